"""Where a run's log lines go: always log.jsonl, and optionally TensorBoard and Weights & Biases."""

import json
from pathlib import Path
from typing import Any, Protocol

from comex_fast.config import Config
from comex_fast.errors import import_extra
from comex_fast.io.files import replacing
from comex_fast.runs.folder import RunFolder

Record = dict[str, Any]


class Logger(Protocol):
    def log(self, record: Record) -> None: ...

    def close(self) -> None: ...


class JsonLines:
    def __init__(self, path: Path, phase: str, step: int) -> None:
        """Lines of `phase` after `step` are dropped, because the run is about to repeat those steps."""
        kept = [record for record in read_log(path) if record["phase"] != phase or record["step"] <= step]
        with replacing(path, "w", durable=False) as file:
            file.writelines(json.dumps(record) + "\n" for record in kept)
        self.file = path.open("a", buffering=1)

    def log(self, record: Record) -> None:
        self.file.write(json.dumps(record) + "\n")

    def close(self) -> None:
        self.file.close()


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        self.writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter(folder)

    def log(self, record: Record) -> None:
        for name, value in _scalars(record).items():
            self.writer.add_scalar(name, value, record["step"])

    def close(self) -> None:
        self.writer.close()


class WeightsAndBiases:
    def __init__(self, target: str, folder: Path, phase: str, config: Config) -> None:
        entity, _, project = target.rpartition("/")
        self.run = import_extra("wandb", "wandb").init(
            entity=entity or None,
            project=project,
            group=folder.name,
            job_type=phase,
            dir=folder,
            config=config.values(),
        )

    def log(self, record: Record) -> None:
        self.run.log(_scalars(record), step=record["step"])

    def close(self) -> None:
        self.run.finish()


def open_loggers(run: RunFolder, config: Config, phase: str, step: int) -> list[Logger]:
    loggers: list[Logger] = [JsonLines(run.log, phase, step)]
    if config.execution.tensorboard:
        loggers.append(TensorBoard(run.path / "tensorboard"))
    if config.execution.wandb:
        loggers.append(WeightsAndBiases(config.execution.wandb, run.path, phase, config))
    return loggers


def read_log(path: Path) -> list[Record]:
    """The complete lines. A kill can cut the last one short."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _scalars(record: Record) -> dict[str, float]:
    return {f"{record['phase']}/{name}": value for name, value in record.items() if isinstance(value, float)}
