"""Fits the constants in comex_fast/discovery/constants.py to the piles of `bench.photos DATA --table`.

python -m bench.fit_survey DATA              new constants, and the accuracies with each data set left out of the fit
python -m bench.fit_survey DATA --ablation   what each step is worth

A fit is one round of the cross-entropy method: it tries constants around the present ones, and takes the geometric mean
of the best. Repeat it until they stay. Bursts and clutter are left out, because these piles have neither.
"""

import argparse
import math
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

from bench.accuracy.piles import Pile, Row, table_rows
from comex_fast.discovery.communities import Graph
from comex_fast.discovery.constants import Constants
from comex_fast.discovery.joining import joined
from comex_fast.discovery.search import cut, neighbour_graph, settle
from comex_fast.discovery.space import Space
from comex_fast.evaluation.pile import under_own_names
from comex_fast.io.tables import markdown_table

# The deviation of each constant's logarithm among the candidates. A cut is slow, so several candidates share one.
_OF_CUT = {"neighbours_power": 0.06, "rows_per_resolution": 0.25, "least_resolution": 0.2, "label_weight": 0.3}
_OF_TESTS = {"most_link": 0.15, "link_size_power": 0.2, "least_size": 0.2, "clearness_power": 0.1}
_OF_TESTS["missing_labels_weight"] = 0.3
_BEST_SHARE = 0.12
_ABLATIONS: dict[str, dict[str, float]] = {
    "Nothing": {},
    "The labelled rows' weight": {"label_weight": 0},
    "The least resolution": {"least_resolution": 0},
    "The test for parts": {"most_link": math.inf},
    "Its scaling by size": {"link_size_power": 0, "most_link": Constants.most_link / 100**Constants.link_size_power},
    "The test for knots": {"least_size": 1e-9},
    "The leniency for missing labels": {"missing_labels_weight": 0},
}


class Trial:
    """A pile, with the stages of its search that several candidates share."""

    def __init__(self, pile: Pile) -> None:
        self.features, self.given, self.truth = torch.from_numpy(pile.features), pile.given, pile.truth
        self.units = Space.fit(self.features, self.given, np.random.default_rng(0)).place(self.features)
        self.cut = cache(self._cut)

    def _cut(self, constants: Constants) -> tuple[Graph, np.ndarray]:
        graph = neighbour_graph(self.units, constants)[0]
        return graph, cut(graph, self.given, None, constants, np.random.default_rng(0))

    def outcome(self, constants: Constants) -> tuple[float, int]:
        """The accuracy on the pile, and the number of new classes."""
        graph, groups = self.cut(Constants(**{name: getattr(constants, name) for name in _OF_CUT}))
        groups = settle(self.units, graph, self.given, groups, None, constants)
        groups = joined(self.features, self.units, self.given, groups)
        is_free, known = self.given < 0, int(self.given.max()) + 1
        return under_own_names(groups[is_free], self.truth[is_free], known)["all"], int(groups.max()) + 1 - known


def outcomes(piles: list[Pile], candidates: list[Constants]) -> np.ndarray:
    """[candidates, 2], as means over the piles"""
    return np.mean([[trial.outcome(each) for each in candidates] for trial in map(Trial, piles)], 0)


def varied(constants: Constants, deviations: dict[str, float], rng: np.random.Generator) -> Constants:
    factors = {name: math.exp(rng.normal(0, deviation)) for name, deviation in deviations.items()}
    return replace(constants, **{name: getattr(constants, name) * factor for name, factor in factors.items()})


def mean_of_best(candidates: list[Constants], accuracies: np.ndarray) -> Constants:
    best = np.argsort(-accuracies)[: math.ceil(_BEST_SHARE * len(candidates))]
    means = np.exp(np.log([list(asdict(candidates[index]).values()) for index in best]).mean(0))
    return Constants(*(float(f"{mean:.3g}") for mean in means))


def fit(rows: list[Row], cuts: int, seed: int) -> str:
    rng = np.random.default_rng(seed)
    of_cuts = [varied(Constants(), _OF_CUT, rng) for _ in range(cuts)]
    candidates = [varied(constants, _OF_TESTS, rng) for constants in of_cuts for _ in range(cuts)]
    accuracies = np.array([outcomes(list(map(row.draw, row.fitted)), candidates)[:, 0] for row in rows])
    fitted, table = mean_of_best(candidates, accuracies.mean(0)), []
    for row in rows:
        unseen = mean_of_best(candidates, accuracies[[other.source != row.source for other in rows]].mean(0))
        figures = outcomes(list(map(row.draw, row.reported)), [Constants(), fitted, unseen])
        table.append([row.name, *(f"{accuracy:.1f} ({count:.1f})" for accuracy, count in figures)])
    columns = ["Accuracy (new classes)", "Present constants", "Fitted to all", "With its data set left out"]
    return f"{fitted}\n\n{markdown_table(columns, table)}"


def ablation(rows: list[Row]) -> str:
    candidates = [Constants(**changes) for changes in _ABLATIONS.values()]
    accuracies = np.array([outcomes(list(map(row.draw, row.reported)), candidates)[:, 0] for row in rows])
    table = [
        [name, f"{own.mean():.1f}", f"{(accuracies[:, 0] - own).max():.1f}"]
        for name, own in zip(_ABLATIONS, accuracies.T, strict=True)
    ]
    return markdown_table(["Without", "Mean accuracy", "Largest loss of a row"], table)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.fit_survey", description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("--ablation", action="store_true")
    parser.add_argument("--cuts", type=int, default=8, help="the number of candidates is its square")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder")
    rows = table_rows(arguments.data)
    print(ablation(rows) if arguments.ablation else fit(rows, arguments.cuts, arguments.seed))


if __name__ == "__main__":
    main()
