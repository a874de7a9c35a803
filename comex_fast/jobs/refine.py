"""`refine`: applies a user's answers to a finished run, and fits its classifier again from the stored features."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.functional import normalize

from comex_fast.data.task import UNKNOWN
from comex_fast.discovery.familiarity import Familiarity
from comex_fast.discovery.newcomers import place_newcomers
from comex_fast.discovery.whitening import Whitening
from comex_fast.errors import InputError, some_of
from comex_fast.evaluation.metrics import Metrics
from comex_fast.evaluation.pile import under_one_match
from comex_fast.files import read_json, write_json
from comex_fast.inference.assignments import Assigned
from comex_fast.inference.calibration import fit_readout
from comex_fast.inference.naming import DISCARD, Naming, cluster_names
from comex_fast.review.answers import AnswerFiles, Answers
from comex_fast.review.reviewing import Review, answer_files, followed_renames
from comex_fast.review.sorting import NO_LABEL, Sorter, Sorting
from comex_fast.runs.folder import RunFolder, write_tensors
from comex_fast.runs.pile import DISCARDED, Pile, Refinement

logger = logging.getLogger(__name__)
# A corrected photo counts this often, so that the classifier too gets it right.
_CORRECTION_WEIGHT = 10
Progress = Callable[[float, str], None]
"""It is told the share that is done, and what comes next."""


def open_review(path: str | Path) -> Review:
    return Review(_with_pile(RunFolder(path)))


def refine(
    path: str | Path, add: Sequence[Path] = (), device: str = "auto", progress: Progress = lambda share, stage: None
) -> Metrics:
    run = _with_pile(RunFolder(path))
    with run.locked():
        progress(0.05, "Reading the answers")
        pile, base_names, clusters = run.read_pile(), run.read_description()["base_classes"], run.count_clusters()
        assert pile is not None
        if add:
            from comex_fast.jobs.adding import with_new_photos  # It loads the encoder's libraries.

            answer_files(run, pile, clusters).read()  # A malformed file stops the job before the encoding.
            pile = with_new_photos(run, pile, add, device)
        answers = _read_answers(run, answer_files(run, pile, clusters))

        if pile.is_waiting.any():
            progress(0.15, "Looking for classes among the new photos")
            pile, clusters = _with_newcomers_placed(pile, len(base_names), clusters)
        progress(0.3, "Teaching the other photos")
        sorting = Sorter(pile, base_names, clusters).sort(answers)
        groups, labels = _as_groups(sorting, run.read_refinement())
        pile = replace(pile, groups=groups, is_corrected=sorting.is_corrected)

        progress(0.6, "Training the classifier")
        features = torch.from_numpy(pile.features)
        whitened = _whitened(run, features)
        readout = _fit(whitened, pile, len(labels))
        earlier = run.read_familiarity()
        familiarity = Familiarity.fit(earlier.space if earlier else sorting.sorter.space, features, groups)

        # In this order, each file opens with the others after a kill, and `refine` again finishes the work.
        progress(0.9, "Saving")
        write_tensors(run.refinement, Refinement(readout, labels).as_tensors())
        write_tensors(run.pile, pile.as_tensors())
        write_tensors(run.familiarity, familiarity.state_dict())
        _write_names(answer_files(run, pile, len(labels) - len(base_names)), labels, answers)
        is_listed = sorting.is_free & (groups != DISCARDED)
        probabilities = readout(normalize(whitened[is_listed], dim=-1)).detach().softmax(-1)
        return _write_results(run, pile.take(is_listed), probabilities, base_names)


def _with_pile(run: RunFolder) -> RunFolder:
    config = run.read_config()
    if not config.data.labelled:
        raise InputError(
            f"{run} is a benchmark's run; only one on --labelled and --unlabelled can be reviewed or refined"
        )
    run.check_finished()
    if not run.pile.exists():
        from comex_fast.jobs.evaluate import evaluate

        logger.info("Storing the features of %s, which an earlier release trained", run)
        evaluate(run, {})
    return run


def _read_answers(run: RunFolder, files: AnswerFiles) -> Answers:
    with files.lock:
        answers, unknown = files.read()
        if unknown:
            raise InputError("\n".join(unknown) + "\nCorrect or delete those lines. Nothing was changed")
        if files.deleted:
            logger.warning("%s", some_of(files.deleted))
        if removed := len(files.removed(answers)):
            logger.warning(
                "%d earlier answers are no longer in the files; *-removed.csv in %s keeps them", removed, run
            )
        if renames := followed_renames(run, files, answers):
            logger.info("%d corrections follow their class to its new name", len(renames))
        files.change(renames)
    return answers | renames


def _with_newcomers_placed(pile: Pile, base: int, clusters: int) -> tuple[Pile, int]:
    """The pile, and the number of clusters now."""
    groups = np.where(pile.groups == DISCARDED, pile.first_groups, pile.groups)
    placed = place_newcomers(torch.from_numpy(pile.features), groups, pile.is_waiting, base + clusters)
    first_groups = np.where(pile.is_waiting | (placed != groups), placed, pile.first_groups)
    count = max(clusters, int(placed.max()) + 1 - base)
    logger.info("Placed %d new photos, and found %d new classes among them", pile.is_waiting.sum(), count - clusters)
    return replace(pile, first_groups=first_groups, is_waiting=np.zeros(len(pile), bool)), count


def _as_groups(sorting: Sorting, last: Refinement | None) -> tuple[np.ndarray, list[str]]:
    """Each photo's base class or cluster, and the label of each of those. A label that has none gets a cluster."""
    labels, first = list(sorting.group_labels), sorting.sorter.pile.first_groups
    for label in (sorting.labels[place] for place in np.unique(sorting.places)):
        if label in (*labels, NO_LABEL, DISCARD):
            continue
        # A stale copy of names.csv may have been saved over the row that this label had.
        former = last.labels.index(label) if last and label in last.labels else -1
        if former >= 0 and sorting.kind(labels[former]) == "unnamed" and not (first == former).any():
            labels[former] = label
        else:
            labels.append(label)
    home = {label: labels.index(label) for label in labels} | {NO_LABEL: -1, DISCARD: DISCARDED}
    moved = np.array([home.get(label, -1) for label in sorting.labels])[sorting.places]
    place_of = np.array([sorting.labels.index(label) for label in labels])
    return np.where((moved >= 0) & (first >= 0) & (place_of[first] == sorting.places), first, moved), labels


def _whitened(run: RunFolder, features: Tensor) -> Tensor:
    """As the model's classifier takes them. The encoder's weights are not read."""
    if not run.read_config().architecture.whiten:
        return features
    whitening = Whitening(features.shape[1])
    with safe_open(run.model, "pt") as stored:
        whitening.load_state_dict({name: stored.get_tensor(f"whitening.{name}") for name in whitening.state_dict()})
    return whitening(features)


def _fit(whitened: Tensor, pile: Pile, groups: int) -> nn.Linear:
    rows = np.repeat(np.arange(len(pile)), (pile.groups >= 0) * np.where(pile.is_corrected, _CORRECTION_WEIGHT, 1))
    readout = nn.utils.skip_init(nn.Linear, whitened.shape[1], groups)
    fit_readout(readout, whitened[rows], torch.from_numpy(pile.groups[rows]))
    return readout


def _write_names(files: AnswerFiles, labels: list[str], read: Answers) -> None:
    """Give each cluster a row with its name, unless the user has changed that row since the answers were `read`."""
    own = zip(cluster_names(files.base_names, len(files.clusters)), labels[len(files.base_names) :], strict=True)
    names = Answers({cluster: "" if label == cluster else label for cluster, label in own})
    with files.lock:
        files.change(names.where(read, files.read()[0]))


def _write_results(run: RunFolder, pile: Pile, probabilities: Tensor, base_names: list[str]) -> Metrics:
    naming = Naming.read(run.names, base_names, run.count_clusters())
    assigned, is_scored = Assigned.by_groups(naming, pile, probabilities), pile.truth != UNKNOWN
    assigned.write(run.assignments, pile.paths, naming)
    metrics = read_json(run.metrics) | {"novel_classes": assigned.count_novel(naming)}
    if is_scored.any():
        metrics["unlabelled"] = under_one_match(assigned.places[is_scored], pile.truth[is_scored], len(base_names))
    write_json(run.metrics, metrics)
    logger.info(
        "%d photos are in %d known and %d new classes, with %d corrections. `comex-fast report %s` renews the report",
        *(len(pile), len(base_names), metrics["novel_classes"], pile.is_corrected.sum(), os.fspath(run.path)),
    )
    return metrics
