"""The last stage of `train` and `evaluate`: a finished model's metrics, assignments and page."""

import logging
from collections.abc import Sequence

import numpy as np

from comex_fast.config import Config
from comex_fast.data.pictures import why_unreadable
from comex_fast.data.task import UNKNOWN, Task, Truth
from comex_fast.discovery.survey import Survey
from comex_fast.evaluation.metrics import Metrics, score, score_pile
from comex_fast.evaluation.pile import seeded_kmeans
from comex_fast.evaluation.protocols import ProtocolAnswers
from comex_fast.features.sources import FeatureSource
from comex_fast.files import write_csv, write_json
from comex_fast.inference.naming import Naming, write_blank_names
from comex_fast.inference.predictor import Predictor, write_answers
from comex_fast.machine.world import World
from comex_fast.method.model import Model
from comex_fast.review.findings import Findings, Labelled
from comex_fast.review.groups import collapse_warning
from comex_fast.runs.edits import keeping_edits
from comex_fast.runs.folder import RunFolder, read_tensors
from comex_fast.runs.manifest import Manifest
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
    naming = Naming.read(run.names, task.base_names, config.data.classes.novel)
    known = _first_of_each(task.base_labels, _KNOWN_PER_CLASS if config.execution.report else 0)
    pile_features, test_features, known_features = map(source.features, (task.novel, truth.test, task.base[known]))
    scores_pile = (config.surveys or config.data.labelled) and (truth.novel_labels != UNKNOWN).any()
    base_features = source.features(task.base) if scores_pile else None
    if not world.is_first:
        return {}

    pile_read, test_read = (~np.isin(rows, list(source.damaged)) for rows in (task.novel, truth.test))
    pile = Labelled(pile_features, truth.novel_labels).take(pile_read)
    test = Labelled(test_features, truth.test_labels).take(test_read)
    images, places = task.images.take(task.novel[pile_read]), manifest.pile_places(task.images.digests[task.novel])
    places = places[pile_read]
    predictor, survey = Predictor(model, config, naming), run.read_survey()
    on_pile = ProtocolAnswers.of(model, pile.features, config)

    # The survey and k-means were fitted during training, so they have no answer for a photo that came later.
    is_whole = bool((places >= 0).all())
    is_stray = np.zeros(len(places), bool) if survey is None else (places >= 0) & (survey.labels[places] < 0)
    answers = predictor.answers(pile.features)
    ranked = ([answer.rejected() if stray else answer] for answer, stray in zip(answers, is_stray, strict=True))

    with keeping_edits(run.assignments):
        write_answers(run.assignments, zip(images.paths, ranked, strict=True))
    write_blank_names(run.names, task.base_names, config.data.classes.novel)
    skipped = sorted(task.damaged + [task.images.paths[row] for row in source.damaged])
    write_csv(run.skipped, ["path", "reason"], ([path, why_unreadable(path)] for path in skipped))
    warnings = [*notes, *_cluster_warnings(on_pile.as_novel[predictor.head], places, survey, config)]
    if is_stray.any():
        warnings.append(f"{is_stray.sum()} images seem to be of no class; {run.assignments.name} has them as rejected")
    if skipped:
        warnings.append(f"{len(skipped)} unreadable files were skipped; {run.skipped} lists them")
    for warning in warnings:
        logger.warning("%s", warning)

    kmeans = read_tensors(run.kmeans)["clusters"].numpy()[places] if is_whole else None
    others = {"survey": survey.labels[places]} if survey is not None and is_whole else {}
    if base_features is not None:
        others["seeded_kmeans"] = _seeded_baseline(run, Labelled(base_features, task.base_labels), pile, config)
    metrics = _score(predictor, pile, on_pile, test, kmeans, is_stray, others) | {
        "novel_classes": config.data.classes.novel if survey is None else survey.novel_classes,
        "head_losses": model.head_losses.tolist(),
        "skipped_files": len(skipped),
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
            known=Labelled(known_features, task.base_labels[known]),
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


def _score(
    predictor: Predictor,
    pile: Labelled,
    on_pile: ProtocolAnswers,
    test: Labelled,
    kmeans: np.ndarray | None,
    is_stray: np.ndarray,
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
        answers = np.where(is_stray, -1, named_pile.agnostic[head])
        metrics |= score_pile(answers, pile.features.numpy(), pile.labels, num_base, config.schedule.seed, **others)
    return metrics


def _seeded_baseline(run: RunFolder, base: Labelled, pile: Labelled, config: Config) -> np.ndarray:
    """It is told the true count, and it works in the survey's own space where the run has one."""
    familiarity, count = run.read_familiarity(), len(np.unique(pile.labels[pile.labels >= config.data.classes.base]))
    base_rows, pile_rows = (
        familiarity.space.place(part.features) if familiarity else part.features for part in (base, pile)
    )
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
