"""cost.json: the arithmetic and the time of each stage of a run. A stage that is repeated replaces its entry."""

from pathlib import Path
from typing import Any

from comex_fast.errors import InputError
from comex_fast.io.files import read_json, write_json

_LOST = "stages lost from a damaged file"


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path = path

    def entry(self, stage: str) -> dict[str, float]:
        return {"flop": 0, "seconds": 0.0} | self._stages().get(stage, {})

    def enter(self, stage: str, **figures: float) -> None:
        write_json(self.path, self._stages() | {stage: self.entry(stage) | figures})

    def as_metrics(self) -> dict[str, Any]:
        """It is empty where the ledger is missing or has lost entries, because a part of the cost would mislead."""
        stages = self._stages()
        flop, seconds = (sum(stage[name] for stage in stages.values()) for name in ("flop", "seconds"))
        return {"cost": {"pflop": flop / 1e15, "seconds": seconds}} if stages and _LOST not in stages else {}

    def _stages(self) -> dict[str, dict[str, float]]:
        try:
            return read_json(self.path) if self.path.is_file() else {}
        except InputError:
            return {_LOST: {"flop": 0, "seconds": 0.0}}
