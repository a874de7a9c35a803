"""Turns pytest-benchmark's JSON into tables and a plot."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from comex_fast.io.tables import markdown_table

Case = dict[str, Any]


def groups(results: dict[str, Any]) -> dict[str, list[Case]]:
    """Each group's cases in the order that they ran, with their speed relative to the first."""
    grouped: dict[str, list[Case]] = defaultdict(list)
    for entry in results["benchmarks"]:
        calls = entry["extra_info"].get("calls", 1)
        seconds = {name: entry["stats"][name] / calls for name in ("median", "q1", "q3")}
        grouped[entry["group"]].append(entry["extra_info"] | seconds | {"rounds": entry["stats"]["rounds"]})
    return {
        name: [{"ratio": cases[0]["median"] / case["median"]} | case for case in cases]
        for name, cases in grouped.items()
    }


def tables(results: dict[str, Any]) -> str:
    machine = results["machine_info"]
    parts = [
        f"{machine['hardware']}; " + ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    ]
    header = ["Case", "Median (ms)", "Quartiles (ms)", "Speed", "Peak (MB)", "First call (s)", "Of the limit"]
    for name, cases in groups(results).items():
        rows = [
            [
                case["case"],
                _milliseconds(case["median"]),
                f"{_milliseconds(case['q1'])} to {_milliseconds(case['q3'])}",
                speed(case),
                "" if case["peak_bytes"] is None else f"{case['peak_bytes'] / 1e6:,.0f}",
                f"{case['first_call']:.1f}",
                share_of_limit(case),
            ]
            for case in cases
        ]
        parts += [f"### {name}", markdown_table(header, rows)]
    return "\n\n".join(parts) + "\n"


def speed(case: Case) -> str:
    """With its quartiles, if its rounds alternated with the baseline's."""
    spread = f" ({case['ratio_q1']:.2f} to {case['ratio_q3']:.2f})" if "ratio_q1" in case else ""
    return f"{case['ratio']:.2f}{spread}"


def share_of_limit(case: Case) -> str:
    return f"{case['least_seconds'] / case['median']:.0%} of {case['limit']}" if "limit" in case else ""


def plot(results: dict[str, Any], path: Path) -> None:
    grouped = groups(results)
    heights = [len(cases) + 1 for cases in grouped.values()]
    figure = Figure(figsize=(8, 0.27 * sum(heights) + 1), layout="constrained")
    panels = figure.subplots(len(grouped), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, cases) in zip(panels, grouped.items(), strict=True):
        bars = axes.barh([case["case"] for case in cases], [case["ratio"] for case in cases], color="#3b6ea5")
        bars[0].set_color("#999999")
        axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize=8)
        axes.set_title(name, loc="left", fontsize=9, fontweight="bold")
        axes.tick_params(labelsize=8)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel(f"Speed relative to the first row ({results['machine_info']['hardware']})", fontsize=9)
    figure.savefig(path, dpi=100)


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.0f}" if seconds >= 0.1 else f"{1000 * seconds:.3g}"
