"""`evaluate`: scores a finished run, and writes its metrics and assignments."""

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from comex_fast import limits
from comex_fast.config import Execution
from comex_fast.data.task import Truth
from comex_fast.files import write_csv, write_json
from comex_fast.results.classifier import answers, write_answers
from comex_fast.results.metrics import Metrics, score
from comex_fast.results.predictions import Predictions
from comex_fast.run_folder import RunFolder, read_tensors
from comex_fast.training.setup import Setup, set_up

logger = logging.getLogger(__name__)


def evaluate(path: str | Path, **settings: Any) -> Metrics:
    run = RunFolder(path)
    stored, state = run.read_config(), run.read_model()
    # How the run trained says nothing about this machine.
    fresh = vars(Execution(compile=False, cuda_graph=False, cache_dir=stored.execution.cache_dir))
    config = stored.with_settings(**fresh | settings)
    limits.check(config)
    run.check_settings(config)
    with set_up(config) as (setup, truth), run.locked() if setup.world.is_first else nullcontext():
        run.check_data(setup.task.fingerprint())
        setup.model.load_state_dict(state)
        return write_results(setup, truth, run)


def write_results(setup: Setup, truth: Truth, run: RunFolder) -> Metrics:
    task, model, feed = setup.task, setup.model, setup.feed
    features = feed.features(task.novel), feed.features(truth.test)
    if not setup.world.is_first:
        return {}

    train_read, test_read = (~np.isin(rows, list(feed.damaged)) for rows in (task.novel, truth.test))
    train = Predictions.of(model, features[0], setup.config).take(train_read)
    test = Predictions.of(model, features[1], setup.config).take(test_read)
    kmeans = read_tensors(run.kmeans)["clusters"].numpy()[train_read]
    num_base, head = len(task.base_names), model.best_head
    metrics = score(train, truth.novel_labels[train_read], test, truth.test_labels[test_read], kmeans, num_base, head)

    paths = [task.images.paths[row] for row in task.novel[train_read]]
    write_answers(run.assignments, zip(paths, answers(train, head, task.base_names), strict=True))
    skipped = sorted(task.damaged + [task.images.paths[row] for row in feed.damaged])
    write_csv(run.skipped, ["path"], ([path] for path in skipped))
    if skipped:
        logger.warning("%d unreadable files were skipped; %s lists them", len(skipped), run.skipped)
    if model.experts.num_novel > 1 and len(np.unique(train.as_novel[head])) == 1:
        logger.warning("Every novel image fell into one cluster: train longer, or lower --base-lr")

    metrics |= {"head_losses": model.head_losses.tolist(), "skipped_files": len(skipped)}
    write_json(run.metrics, metrics)
    return metrics
