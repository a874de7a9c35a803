"""A whole run of the paper's recipe, organised as the official code organises it, and written here from the method.

    python -m bench.baselines.official DATA --out FILE.json

It is eager, with torchvision's ResNet-18, the heads of `bench.baselines.baseline` and a Pillow loader. It has the
precision, the
allocator, the memory layout and the schedule that our own `--recipe paper` has, and it saves no checkpoint.
"""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from torchvision.models import resnet18
from tqdm import tqdm

from bench.baselines.baseline import BaselineHeads
from bench.baselines.pillow_views import PillowViews
from bench.timed.measure import as_in_training
from comex_fast.config import Config, preset
from comex_fast.data.finding.sources import load_benchmark
from comex_fast.data.task import Task
from comex_fast.evaluation.metrics import matched
from comex_fast.io.files import write_json
from comex_fast.training.phases import Phase, plan_discovery, plan_pretraining

Loss = Callable[[list[Tensor], Tensor], Tensor]


class OfficialRun:
    def __init__(self, task: Task, config: Config) -> None:
        self.task, self.config, self.runtime = task, config, as_in_training(config.execution)
        torch.manual_seed(config.schedule.seed)
        self.encoder = resnet18()
        self.heads = BaselineHeads(self.encoder.fc.in_features, config).to(self.runtime.device)
        self.encoder.fc = nn.Identity()
        self.encoder.to(self.runtime.device, memory_format=torch.channels_last)

    def train(self) -> None:
        self._fit(plan_pretraining(self.task, self.config, 1), self._pretraining_loss)
        self._fit(plan_discovery(self.task, self.config, 1), self.heads)

    @torch.no_grad()
    def clusters(self) -> np.ndarray:
        """Of the novel training images, by the first head, which is the one that the official code always picks."""
        self.encoder.eval()
        self.heads.eval()
        novel, answers = self.task.novel, []
        rows = np.array_split(novel, -(-len(novel) // self.config.schedule.batch_size))
        for views in self._views(rows, augments=False):
            with self.runtime.autocast():
                features = self._features(views)
                own, shared = (head(features)[0][0, 0] for head in (self.heads.head_novel, self.heads.head_batch_novel))
            answers.append((own + shared[:, self.heads.num_base :]).argmax(-1).cpu())
        return torch.cat(answers).numpy()

    def _fit(self, phase: Phase, loss_of: Loss) -> None:
        parameters, schedule = [*self.encoder.parameters(), *self.heads.parameters()], phase.schedule
        optimiser = torch.optim.SGD(parameters, schedule.base_lr, schedule.momentum, weight_decay=phase.weight_decay)
        scaler = torch.amp.GradScaler(self.runtime.device.type, enabled=self.runtime.precision == "fp16")
        draws = list(phase.sampler.draws(0, phase.steps))
        batches = self._views([draw.rows for draw in draws], augments=True)
        for draw, views in zip(draws, tqdm(batches, phase.name, len(draws), mininterval=10), strict=True):
            labels = torch.full([len(draw.rows)], self.heads.num_base)
            labels[: len(draw.labels)] = torch.from_numpy(draw.labels)
            optimiser.param_groups[0]["lr"] = phase.learning_rate(draw.epoch)
            self.heads.normalise_prototypes()
            with self.runtime.autocast():
                loss = loss_of(self._features(views), labels.to(self.runtime.device))
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()

    def _pretraining_loss(self, views: list[Tensor], labels: Tensor) -> Tensor:
        logits = torch.cat([self.heads.head_base(normalize(features, dim=-1)) for features in views])
        return cross_entropy(logits / self.config.objective.temperature, labels.repeat(len(views)))

    def _views(self, rows: list[np.ndarray], augments: bool) -> Iterable[list[Tensor]]:
        views = PillowViews(self.task.images.paths, self.config, augments)
        return views.batches([batch.tolist() for batch in rows], self.runtime.device)

    def _features(self, views: list[Tensor]) -> list[Tensor]:
        return [self.encoder(view.contiguous(memory_format=torch.channels_last)) for view in views]


def novel_accuracy(config: Config) -> float:
    """Task-aware, on the novel training images."""
    task, truth = load_benchmark(config.data, config.cache_folder, ())
    run = OfficialRun(task, config)
    run.train()
    return 100 * matched(run.clusters(), truth.novel_labels) / len(task.novel)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.baselines.official", description=__doc__)
    parser.add_argument("data", help="the folder of imagenet-mini")
    parser.add_argument("--out", type=Path, required=True, help="the JSON file for the accuracy")
    parser.add_argument("--cache-dir", default=Config().execution.cache_dir)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    settings = vars(parser.parse_args())
    out, data = settings.pop("out"), settings.pop("data")
    write_json(out, {"novel": novel_accuracy(preset("imagenet-mini", data_dir=data, **settings))})


if __name__ == "__main__":
    main()
