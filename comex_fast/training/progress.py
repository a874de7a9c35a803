"""A phase's progress bar and log lines."""

import math
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from comex_fast.errors import TrainingError
from comex_fast.io.progress_bars import redraw_seconds
from comex_fast.training.loggers import Logger
from comex_fast.training.phases import Phase

Batch = TypeVar("Batch")


class _Waits:
    """By the device's own clock. The host runs ahead of a card, so its wait for a batch overstates the card's."""

    def __init__(self, device: torch.device) -> None:
        self.on_card, self.spans = device.type == "cuda", list[tuple[Any, Any]]()
        self.since = self.now()

    def now(self) -> Any:
        if not self.on_card:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def take_share(self, now: Any) -> float:
        """Of the time from the last call to `now`, on the same clock. The device must have caught up."""
        spans, began, self.spans, self.since = self.spans, self.since, [], now
        waited, whole = sum(self._between(*span) for span in spans), self._between(began, self.since)
        return waited / max(whole, waited, 1e-9)

    def _between(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) if self.on_card else end - start


class Progress:
    def __init__(self, phase: Phase, start: int, loggers: list[Logger], visible: bool, device: torch.device) -> None:
        self.phase, self.loggers = phase, loggers
        self.last_step, self.last_time, self.waits = start, time.perf_counter(), _Waits(device)
        self.visible = visible
        self.bar = self._open_bar(start)

    def _open_bar(self, steps_done: int) -> tqdm:
        return tqdm(
            desc=self.phase.name,
            initial=steps_done * self.phase.batch_rows,
            total=self.phase.steps * self.phase.batch_rows,
            disable=not self.visible,
            unit=" images",
            unit_scale=True,
            miniters=1,
            mininterval=redraw_seconds(),
            bar_format="{desc:<11} {percentage:3.0f}%|{bar:20}| {rate_noinv_fmt}, {remaining} left{postfix}",
        )

    def watch(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Pass the batches on, counting them and the time spent waiting for each."""
        start, asked = self.last_step, self.waits.now()
        for count, batch in enumerate(batches):
            self.waits.spans.append((asked, self.waits.now()))
            yield batch
            if count == 0:  # The first step compiles. Left in, it would distort the time left for minutes.
                self.bar.leave = False
                self.bar.close()
                self.bar = self._open_bar(start + 1)
            else:
                self.bar.update(self.phase.batch_rows)
            asked = self.waits.now()

    def report(self, step: int, totals: Tensor, figures: dict[str, float]) -> None:
        """Log the epoch's mean losses so far, after `step` steps, and stop the run if they are not finite."""
        epoch, position = divmod(step - 1, self.phase.sampler.steps_per_epoch)
        reached = self.waits.now()
        loss, *head_losses = (total / (position + 1) for total in totals.tolist())
        if not math.isfinite(loss):
            raise diverged(self.phase, epoch, "the loss")
        now = time.perf_counter()
        record = {
            "phase": self.phase.name,
            "epoch": epoch + 1,
            "step": step,
            "learning_rate": self.phase.rate_at(step - 1),
            "loss": loss,
            "head_losses": head_losses,
            "images_per_second": (step - self.last_step) * self.phase.batch_rows / (now - self.last_time),
            "data_wait_share": self.waits.take_share(reached),
            **figures,
        }
        for logger in self.loggers:
            logger.log(record)
        self.bar.set_postfix_str(
            f"epoch {epoch + 1}/{self.phase.epochs}, loss {loss:.3f}, data wait {record['data_wait_share']:.0%}", False
        )
        self.last_step, self.last_time = step, now

    def close(self) -> None:
        self.bar.close()
        for logger in self.loggers:
            logger.close()


def diverged(phase: Phase, epoch: int, what: str) -> TrainingError:
    return TrainingError(
        f"{what} stopped being finite in epoch {epoch + 1} of {phase.name}. The last good checkpoint is intact; "
        "try a lower --base-lr in a new run, or another --precision"
    )
