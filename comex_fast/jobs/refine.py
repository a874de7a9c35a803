"""`refine`: renews a run's results by the user's answers, from its stored features."""

import logging
from collections.abc import Sequence
from pathlib import Path

from comex_fast.errors import InputError
from comex_fast.evaluation.metrics import Metrics
from comex_fast.jobs.adding import with_new_photos
from comex_fast.jobs.gathering import gather_stored
from comex_fast.jobs.results import Progress, write_results
from comex_fast.review.reviewing import Review
from comex_fast.runs.folder import RunFolder

logger = logging.getLogger(__name__)


def open_review(path: str | Path) -> Review:
    return Review(_with_pile(RunFolder(path)))


def refine(
    path: str | Path, add: Sequence[Path] = (), device: str = "auto", progress: Progress = lambda share, stage: None
) -> Metrics:
    run = _with_pile(RunFolder(path))
    with run.locked():
        pile = run.read_pile()
        assert pile is not None
        if add:
            Review(run, pile).sorting()  # A malformed file stops the job before the encoding.
            pile = with_new_photos(run, pile, add, device)
        config = run.read_config().with_settings(report=run.report.exists())
        model = run.read_model_without_encoder(pile.features.shape[1])
        metrics = write_results(run, config, model, gather_stored(run, pile), progress)
    logger.info("%s is renewed, with %d new classes", run.assignments, metrics["novel_classes"])
    return metrics


def _with_pile(run: RunFolder) -> RunFolder:
    config = run.read_config()
    if not config.data.labelled:
        raise InputError(
            f"{run} is a benchmark's run; only one on --labelled and --unlabelled can be reviewed or refined"
        )
    run.check_finished()
    if not run.pile.exists():
        from comex_fast.jobs.evaluate import evaluate

        logger.info("%s has no stored features, so its photos are read again", run)
        evaluate(run, {})
    return run
