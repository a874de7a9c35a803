"""`evaluate` and `report`: a finished run's metrics, assignments and page."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from comex_fast import limits
from comex_fast.config import Execution
from comex_fast.data.pictures import why_unreadable
from comex_fast.data.task import UNKNOWN, Truth
from comex_fast.evaluation.metrics import Metrics, score, score_pile
from comex_fast.evaluation.protocols import ProtocolAnswers
from comex_fast.files import write_csv, write_json
from comex_fast.inference.naming import Naming, write_blank_names
from comex_fast.inference.predictor import Predictor, write_answers
from comex_fast.review.findings import Findings, Labelled
from comex_fast.review.groups import collapse_warning
from comex_fast.runs.folder import RunFolder, read_tensors
from comex_fast.training.loggers import read_log
from comex_fast.training.setup import Setup, set_up

logger = logging.getLogger(__name__)
# Enough to place each base class's centre.
_KNOWN_PER_CLASS = 20


def evaluate(path: str | Path, **settings: Any) -> Metrics:
    run = RunFolder(path)
    with _reopened(run, settings) as (setup, truth):
        return write_results(setup, truth, run)


@contextmanager
def _reopened(run: RunFolder, settings: dict[str, Any]) -> Iterator[tuple[Setup, Truth]]:
    stored = run.read_config()
    run.check_finished()
    # How the run trained says nothing about this machine.
    fresh = vars(Execution(compile=False, cuda_graph=False, report=False, cache_dir=stored.execution.cache_dir))
    if run.read_config(requested=True).data.num_novel_classes == "auto":  # A benchmark then reads all its classes.
        fresh["num_novel_classes"] = "auto"
    config = stored.with_settings(**fresh | settings)
    limits.check(config)
    run.check_settings(config)
    with set_up(config) as (setup, truth), run.locked() if setup.world.is_first else nullcontext():
        run.check_data(setup.task.fingerprint())
        if survey := run.read_survey():
            setup.adopt(survey)
        run.load_model(setup.model)
        yield setup, truth


def write_results(setup: Setup, truth: Truth, run: RunFolder) -> Metrics:
    """Metrics score the model's own clusters. The assignments and the page go by the user's names."""
    config, task, model, feed = setup.config, setup.task, setup.model, setup.feed
    (num_base, clusters), head = config.data.classes, model.best_head
    naming = Naming.read(run.names, task.base_names, clusters)
    known = _first_of_each(task.base_labels, _KNOWN_PER_CLASS if config.execution.report else 0)
    pile_features, test_features, known_features = map(feed.features, (task.novel, truth.test, task.base[known]))
    if not setup.world.is_first:
        return {}

    pile_read, test_read = (~np.isin(rows, list(feed.damaged)) for rows in (task.novel, truth.test))
    pile = Labelled(pile_features, truth.novel_labels).take(pile_read)
    test = Labelled(test_features, truth.test_labels).take(test_read)
    on_pile, on_test = (ProtocolAnswers.of(model, part.features, config) for part in (pile, test))
    kmeans = read_tensors(run.kmeans)["clusters"].numpy()[pile_read]
    metrics = score(on_pile, pile.labels, on_test, test.labels, kmeans, num_base, head)
    if config.surveys or config.data.labelled:
        answers = on_pile.agnostic[head]
        metrics |= score_pile(answers, pile.features.numpy(), pile.labels, num_base, config.schedule.seed)

    images, predictor = task.images.take(task.novel[pile_read]), Predictor(model, config, naming)
    write_answers(run.assignments, zip(images.paths, predictor.answers(pile.features), strict=True))
    write_blank_names(run.names, task.base_names, clusters)
    skipped = sorted(task.damaged + [task.images.paths[row] for row in feed.damaged])
    write_csv(run.skipped, ["path", "reason"], ([path, why_unreadable(path)] for path in skipped))
    warnings = _warnings(setup, on_pile.as_novel[head], pile_read, skipped, run)
    for warning in warnings:
        logger.warning("%s", warning)
    novel_classes = clusters if setup.survey is None else setup.survey.novel_classes
    metrics |= {
        "novel_classes": novel_classes,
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
            survey=setup.survey,
        )
        write_report(run.report, findings)
        logger.info("Wrote %s", run.report)
    return metrics


def _first_of_each(labels: np.ndarray, count: int) -> np.ndarray:
    """Positions in `labels`, which are sorted."""
    return np.flatnonzero(np.arange(len(labels)) - np.searchsorted(labels, labels) < count)


def _warnings(setup: Setup, clusters: np.ndarray, read: np.ndarray, skipped: list[str], run: RunFolder) -> list[str]:
    (num_base, count), survey = setup.config.data.classes, setup.survey
    warnings = [
        collapse_warning(clusters if survey is None else clusters[survey.labels[read] >= num_base], count),
        survey and not survey.novel_classes and "No novel class was found; --num-novel-classes N asks for N of them",
        skipped and f"{len(skipped)} unreadable files were skipped; {run.skipped} lists them",
    ]
    return [warning for warning in warnings if isinstance(warning, str)]
