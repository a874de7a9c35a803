"""cost.json: the arithmetic and the time of each stage of a run. A stage that is repeated replaces its entry."""

from pathlib import Path
from typing import Any

from comex_fast.files import read_json, write_json


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path = path

    def entry(self, stage: str) -> dict[str, float]:
        return {"flop": 0, "seconds": 0.0} | self._stages().get(stage, {})

    def enter(self, stage: str, **figures: float) -> None:
        write_json(self.path, self._stages() | {stage: self.entry(stage) | figures})

    def as_metrics(self) -> dict[str, Any]:
        """It is empty for a run of the first release, which kept no ledger."""
        stages = self._stages().values()
        flop, seconds = (sum(stage[name] for stage in stages) for name in ("flop", "seconds"))
        return {"cost": {"pflop": flop / 1e15, "seconds": seconds}} if stages else {}

    def _stages(self) -> dict[str, dict[str, float]]:
        return read_json(self.path) if self.path.is_file() else {}
