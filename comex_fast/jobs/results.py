"""The last stage of `train` and `evaluate`: a finished model's metrics, assignments and page."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from comex_fast.config import Config
from comex_fast.data.pictures import why_unreadable
from comex_fast.data.task import UNKNOWN, Task, Truth
from comex_fast.discovery.space import denoised
from comex_fast.discovery.survey import Survey
from comex_fast.evaluation.metrics import Metrics, score, score_pile
from comex_fast.evaluation.pile import seeded_kmeans
from comex_fast.evaluation.protocols import ProtocolAnswers
from comex_fast.features.sources import FeatureSource
from comex_fast.files import write_csv, write_json
from comex_fast.inference.assignments import Assigned
from comex_fast.inference.naming import Naming, write_blank_names
from comex_fast.inference.predictor import Predictor
from comex_fast.machine.world import World
from comex_fast.method.model import Model
from comex_fast.review.findings import Findings, Labelled
from comex_fast.review.groups import collapse_warning
from comex_fast.runs.folder import RunFolder, read_tensors, write_tensors
from comex_fast.runs.manifest import Manifest
from comex_fast.runs.pile import DISCARDED, Pile
from comex_fast.training.loggers import read_log

logger = logging.getLogger(__name__)
# Enough to place each base class's centre.
_KNOWN_PER_CLASS = 20


def write_results(
    run: RunFolder,
    config: Config,
    model: Model,
    task: Task,
    truth: Truth,
    manifest: Manifest,
    source: FeatureSource,
    world: World,
    notes: Sequence[str] = (),
) -> Metrics:
    """All of them go by the user's names, under which clusters may be merged. `notes` join the warnings."""
    scores_pile = (config.surveys or config.data.labelled) and (truth.novel_labels != UNKNOWN).any()
    known = _first_of_each(task.base_labels, _KNOWN_PER_CLASS if config.execution.report else 0)
    known = np.arange(len(task.base)) if scores_pile or config.data.labelled else known
    pile_features, test_features, known_features = map(source.features, (task.novel, truth.test, task.base[known]))
    if not world.is_first:
        return {}

    clusters, survey = run.count_clusters(), run.read_survey()
    predictor = Predictor(model, config, Naming.read(run.names, task.base_names, clusters))
    places = manifest.pile_places(task.images.digests[task.novel])
    is_stray = np.zeros(len(places), bool) if survey is None else (places >= 0) & (survey.labels[places] < 0)
    is_kept, test_read = (~np.isin(rows, list(source.damaged)) for rows in (task.novel, truth.test))
    assigned = Assigned.by_model(predictor, pile_features, is_stray)
    if config.data.labelled:
        groups = np.where(is_stray, -1, predictor.groups(pile_features))
        photos = Pile.of(
            task.images.take(task.novel), pile_features, groups, truth=truth.novel_labels, is_waiting=places < 0
        )
        photos = _store_pile(run, task, known_features, photos, is_kept)
        if run.refinement.exists():
            assigned = Assigned.by_groups(predictor.naming, photos, predictor.probabilities(pile_features))
            is_kept &= photos.groups != DISCARDED

    base, pile = (
        Labelled(known_features, task.base_labels[known]),
        Labelled(pile_features, truth.novel_labels).take(is_kept),
    )
    test = Labelled(test_features, truth.test_labels).take(test_read)
    images, places, assigned = task.images.take(task.novel[is_kept]), places[is_kept], assigned.take(is_kept)
    on_pile = ProtocolAnswers.of(model, pile.features, config)
    # The survey and k-means were fitted during training, so they have no answer for a photo that came later.
    is_whole, is_stray = bool((places >= 0).all()), assigned.places < 0

    assigned.write(run.assignments, images.paths, predictor.naming)
    write_blank_names(run.names, task.base_names, clusters)
    skipped = sorted(task.damaged + [task.images.paths[row] for row in source.damaged])
    write_csv(run.skipped, ["path", "reason"], ([path, why_unreadable(path)] for path in skipped))
    warnings = [*notes]
    if not run.refinement.exists():
        warnings += _cluster_warnings(on_pile.as_novel[predictor.head], places, survey, config)
    if is_stray.any():
        warnings.append(f"{is_stray.sum()} images seem to be of no class; {run.assignments.name} has them as rejected")
    if skipped:
        warnings.append(f"{len(skipped)} unreadable files were skipped; {run.skipped} lists them")
    for warning in warnings:
        logger.warning("%s", warning)

    kmeans = read_tensors(run.kmeans)["clusters"].numpy()[places] if is_whole else None
    others = {"survey": survey.labels[places]} if survey is not None and is_whole else {}
    if scores_pile:
        others["seeded_kmeans"] = _seeded_baseline(run, base, pile, config)
    found = config.data.classes.novel if survey is None else survey.novel_classes
    metrics = _score(predictor, pile, on_pile, test, kmeans, assigned.places, others) | {
        "novel_classes": assigned.count_novel(predictor.naming) if run.refinement.exists() else found,
        "head_losses": model.head_losses.tolist(),
        "skipped_files": len(skipped),
        **run.ledger.as_metrics(),
    }
    write_json(run.metrics, metrics)

    if config.execution.report:
        from comex_fast.review.page import write_report

        scored = {"test images": test, "unlabelled images": pile.take(pile.labels != UNKNOWN)}
        findings = Findings(
            predictor=predictor,
            pile=images,
            features=pile.features,
            head_clusters=on_pile.as_novel,
            assigned=assigned,
            known=base,
            scored={caption: part for caption, part in scored.items() if len(part.labels)},
            class_names=task.base_names + truth.novel_names,
            metrics=metrics,
            warnings=warnings,
            log=read_log(run.log),
            survey=survey,
        )
        write_report(run.report, findings)
        logger.info("Wrote %s", run.report)
    return metrics


def _store_pile(run: RunFolder, task: Task, base_features: Tensor, photos: Pile, is_read: np.ndarray) -> Pile:
    """Write pile.safetensors. Returns the unlabelled `photos` with what refinements have made of them."""
    if earlier := run.read_pile():
        photos = photos.continuing(earlier)
    labelled = Pile.of(task.images.take(task.base), base_features, task.base_labels, known=task.base_labels)
    write_tensors(run.pile, (labelled + photos.take(is_read)).as_tensors())
    return photos


def _score(
    predictor: Predictor,
    pile: Labelled,
    on_pile: ProtocolAnswers,
    test: Labelled,
    kmeans: np.ndarray | None,
    answers: np.ndarray,
    others: dict[str, np.ndarray],
) -> Metrics:
    """The chosen head is scored by what the predictor answers. The mean over heads ignores the user's merges."""
    config, head, num_base = predictor.config, predictor.head, predictor.naming.num_base
    on_test = ProtocolAnswers.of(predictor.model, test.features, config)
    named_pile, named_test = on_pile.named(predictor, pile.features), on_test.named(predictor, test.features)
    unnamed = score(on_pile, pile.labels, on_test, test.labels, kmeans, num_base, head)
    metrics = score(named_pile, pile.labels, named_test, test.labels, kmeans, num_base, head)
    metrics["mean_over_heads"] = unnamed["mean_over_heads"]
    if config.surveys or config.data.labelled:
        metrics |= score_pile(answers, pile.features.numpy(), pile.labels, num_base, config.schedule.seed, **others)
    return metrics


def _seeded_baseline(run: RunFolder, base: Labelled, pile: Labelled, config: Config) -> np.ndarray:
    """It is told the true count, and it works in the survey's own space where the run has one."""
    familiarity, count = run.read_familiarity(), len(np.unique(pile.labels[pile.labels >= config.data.classes.base]))
    rows = torch.cat([base.features, pile.features])
    rows = denoised(familiarity.space.place(rows)) if familiarity else rows
    base_rows, pile_rows = rows.split([len(base.labels), len(pile.labels)])
    return seeded_kmeans(base_rows.numpy(), base.labels, pile_rows.numpy(), count, config.schedule.seed)


def _first_of_each(labels: np.ndarray, count: int) -> np.ndarray:
    """Positions in `labels`."""
    order = labels.argsort(kind="stable")
    rank_in_class = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return order[rank_in_class < count]


def _cluster_warnings(clusters: np.ndarray, places: np.ndarray, survey: Survey | None, config: Config) -> list[str]:
    """From each unlabelled image's cluster, and its place in the pile that the run trained on."""
    num_base, count = config.data.classes
    if survey is not None:
        if not survey.novel_classes:
            return ["No novel class was found; --num-novel-classes N asks for N of them"]
        clusters = clusters[(places >= 0) & (survey.labels[places] >= num_base)]
    collapse = collapse_warning(clusters, count)
    return [collapse] if collapse else []
