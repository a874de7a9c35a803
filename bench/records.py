"""bench/results/ has one file for each machine. The ops' tables in docs/benchmarks.md are made from those files.

python -m bench.records    rewrites the tables
"""

import re
from pathlib import Path
from typing import Any

from bench.timed.report import Case, share_of_limit, speed
from comex_fast.io.files import read_json, write_json
from comex_fast.io.tables import markdown_table

RESULTS = Path(__file__).parent / "results"
PAGE = RESULTS.parent.parent / "docs" / "benchmarks.md"
_OPS = (
    "class_attention",
    "cosine_logits",
    "queue_aggregate",
    "sinkhorn",
    "swapped_cross_entropy",
    "resized_crops",
    "colour_views",
    "stem_convolution",
    "norm_",
)
_PACKED = "Triton, packed"
_OURS = ("torch", "torch, compiled", "Triton", _PACKED)
_TABLES = re.compile(r"(?<=<!-- bench.records -->\n).*(?=<!-- end -->)", re.DOTALL)


def slug(hardware: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", hardware.lower()).strip("-")


def record(machine: dict[str, Any], groups: dict[str, list[Case]]) -> None:
    """Replace these groups of cases in the machine's file."""
    path = RESULTS / f"{slug(machine['hardware'])}.json"
    stored = (read_json(path) if path.exists() else {}) | machine
    rounded = {name: [_rounded(case) for case in cases] for name, cases in groups.items()}
    write_json(path, stored | {"benchmarks": stored.get("benchmarks", {}) | rounded})


def current_page() -> str:
    tables = filter(None, (_op_table(read_json(path)) for path in sorted(RESULTS.glob("*.json"))))
    return _TABLES.sub(lambda _: "\n\n".join(tables) + "\n", PAGE.read_text())


def _op_table(stored: dict[str, Any]) -> str | None:
    from_gpu_check = stored.get("stages", {}).get("ops", {}).get("parts", {}).get("benchmarks", {}).get("result", {})
    groups = stored.get("benchmarks", {}) | from_gpu_check
    rows = [_op_row(name, groups[name]) for name in sorted(groups) if name.startswith(_OPS)]
    if not rows:
        return None
    header = [
        stored["hardware"],
        "Baseline (ms)",
        "Eager",
        "Compiled",
        "Triton",
        "Outside peer",
        "Our best, of the limit",
    ]
    return markdown_table(header, rows)


def _op_row(name: str, cases: list[Case]) -> list[str]:
    baseline, *others = cases
    speeds = {case["case"]: speed(case) for case in others}
    peers = [f"{peer} {own}" for peer, own in speeds.items() if peer not in _OURS]
    best = min((case for case in cases if case["case"] in _OURS), key=lambda case: case["median"], default=baseline)
    *ours, packed = (speeds.get(case, "") for case in _OURS)
    ours[-1] += packed and f", packed {packed}"
    return [name, f"{1000 * baseline['median']:.3g}", *ours, ", ".join(peers), share_of_limit(best)]


def _rounded(case: Case) -> Case:
    return {name: float(f"{value:.4g}") if isinstance(value, float) else value for name, value in case.items()}


if __name__ == "__main__":
    PAGE.write_text(current_page())
