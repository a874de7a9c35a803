"""What each part of the fast recipe's clustering is worth, on the pretrained encoder of a benchmark's run.

    python -m bench.parts RUN [RUN ...]

Each figure is the accuracy of the first clusters with one part left out, as a mean over the clustering's seeds.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from comex_fast.discovery import whole_set
from comex_fast.discovery.matching import is_matched
from comex_fast.discovery.whole_set import EQUAL, UNEQUAL, Balance, Clusterer, assigned, without_nuisance
from comex_fast.encoders.poolnet import PoolNet
from comex_fast.features.sources import LiveFeatures
from comex_fast.io.tables import markdown_table
from comex_fast.jobs.opening import new_model, open_features, read_task
from comex_fast.machine.process import keep_freed_memory, started
from comex_fast.methods.catalogue import ComExSettings
from comex_fast.methods.model import ModelWithHeads
from comex_fast.methods.stored.method import CLASS_STARTS, base_sample
from comex_fast.runs.folder import RunFolder

_SEEDS = range(3)


class Summaries(NamedTuple):
    base: Tensor
    base_labels: Tensor
    novel: Tensor
    unmirrored: Tensor
    """The novel images' without their mirrors."""
    truth: np.ndarray
    widths: list[int]
    """Each layer has so many columns for its whole map, and then as many for its middle."""


def summaries_of(run: RunFolder) -> Summaries:
    config = run.read_config()
    with started(config.execution) as machine:
        (task, truth), model = read_task(config, machine), new_model(config, machine)
        source = open_features(task.images, model.encoder, config, machine)
        assert isinstance(model, ModelWithHeads) and isinstance(source, LiveFeatures)
        if not isinstance(network := model.encoder.network, PoolNet):
            raise SystemExit(f"{run} does not have the fast recipe's encoder")
        run.load_pretraining(model)
        sample = base_sample(task, config.schedule.seed)
        base, unmirrored = (source.summarised(rows, mirrors=False)[1] for rows in (task.base[sample], task.novel))
        novel = source.summarised(task.novel)[1]
    labels, widths = torch.from_numpy(task.base_labels[sample]), [len(network.patches.filters)]
    widths += [layer.channels for layer in network.layers]
    return Summaries(base, labels, novel, unmirrored, truth.novel_labels, widths)


def accuracies(summaries: Summaries) -> Iterator[tuple[str, float]]:
    base, labels, novel, unmirrored, truth, widths = summaries
    last, is_whole = 2 * widths[-1], torch.cat([torch.arange(2 * width) < width for width in widths])

    def accuracy(units: Tensor, balance: Balance = EQUAL, *, averages: bool = True, votes: bool = True) -> float:
        clusterer, scores = Clusterer(units, len(np.unique(truth)), 0), []
        clusterer.units = clusterer.units if averages else units
        for seed in _SEEDS:
            clusterer.generator.manual_seed(seed)
            logits = clusterer.cosines(clusterer.classes, balance, None, CLASS_STARTS) / ComExSettings.sinkhorn_epsilon
            shares = assigned(logits, balance.in_kmeans, ComExSettings.sinkhorn_iters)[0]
            clusters = (clusterer.voted(shares, balance) if votes else shares).argmax(1)
            scores.append(100 * is_matched(clusters.cpu().numpy(), truth - truth.min()).mean())
        return float(np.mean(scores))

    def placed(base: Tensor, novel: Tensor) -> Tensor:
        return without_nuisance(base, labels, novel, len(np.unique(truth)))

    units = placed(base, novel)
    yield "Nothing", accuracy(units)
    yield "The layers before the last", accuracy(placed(base[:, -last:], novel[:, -last:]))
    yield "The middles", accuracy(placed(base[:, is_whole], novel[:, is_whole]))
    yield "The mirror images", accuracy(placed(base, unmirrored))
    yield "The square roots", accuracy(placed(base * base.abs(), novel * novel.abs()))
    yield "The whitening and the main axes", accuracy(normalize(novel - novel.mean(0), dim=-1))
    with patch.object(whole_set, "_HUB_DISCOUNT", 0):
        yield "The discount of bland pictures", accuracy(units)
    yield "The averaging with neighbours", accuracy(units, averages=False)
    yield "The votes", accuracy(units, votes=False)
    yield "The balance of `--equal-classes`", accuracy(units, UNEQUAL)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.parts", description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="runs of --recipe fast that have finished pretraining")
    runs = [RunFolder(path) for path in parser.parse_args().runs]
    keep_freed_memory()
    columns = [dict(accuracies(summaries_of(run))) for run in runs]
    rows = [[part, *(f"{column[part]:.1f}" for column in columns)] for part in columns[0]]
    print(markdown_table(["Left out", *(run.read_config().preset for run in runs)], rows))


if __name__ == "__main__":
    main()
