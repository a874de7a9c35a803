"""The one writer of a finished run's results, for `train`, `evaluate`, `report` and `refine`."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import normalize

from comex_fast.config import Config
from comex_fast.data.task import UNKNOWN
from comex_fast.discovery.separation import mean_average_precision
from comex_fast.errors import InputError
from comex_fast.evaluation.metrics import Metrics
from comex_fast.evaluation.protocols import ProtocolAnswers
from comex_fast.evaluation.scoring import Labelled, score_baselines, score_run, without_novel_classes
from comex_fast.inference.naming import DISCARD, Classes, Naming
from comex_fast.inference.predictor import Predictor, write_answers
from comex_fast.inference.recognising import fit_recognition
from comex_fast.io.csv_output import write_csv
from comex_fast.io.files import keeping_edits, read_json, write_json
from comex_fast.jobs.gathering import Gathered, store_held_out
from comex_fast.jobs.present_labels import with_present_labels
from comex_fast.methods.model import Model
from comex_fast.report.findings import Findings
from comex_fast.report.groups import collapse_warning
from comex_fast.review.sorting import NO_LABEL
from comex_fast.runs.folder import RunFolder, read_clusters, read_survey, write_tensors
from comex_fast.runs.pile import DISCARDED, Pile, describe_missing
from comex_fast.training.loggers import read_log

logger = logging.getLogger(__name__)
_MANY_CLASSES, _CLEAR_PRECISION = 20, 0.8
Progress = Callable[[float, str], None]
"""It is told the share that is done, and what comes next."""


class _Answers(NamedTuple):
    """For each of the `listed` images."""

    listed: Pile
    places: np.ndarray
    confidences: np.ndarray
    by_protocol: ProtocolAnswers


def write_results(
    run: RunFolder, config: Config, model: Model, gathered: Gathered, progress: Progress = lambda share, stage: None
) -> Metrics:
    """All of them go by the user's answers. Without the images, the baselines' figures stay as they were."""
    classes = Classes(run.read_description()["base_classes"], config.data.classes.novel)
    if config.data.labelled:
        progress(0.1, "Reading the answers")
        pile, class_labels = with_present_labels(run, gathered.pile)
    else:
        classes.write_blank_names(run.names)
        pile, class_labels = gathered.pile, classes.labels_in(run)

    progress(0.4, "Training the classifier")
    predictor = _classifier(run, config, model, pile, class_labels)
    answers = _answer(predictor, pile)
    progress(0.7, "Saving")
    skipped = _save(run, predictor, gathered, pile, class_labels, answers)
    warnings = _warn(run, predictor, gathered, answers, skipped)
    base = Labelled(torch.from_numpy(pile.features[~pile.is_free]), pile.known[~pile.is_free])
    metrics = _metrics(run, predictor, gathered, base, answers) | {"skipped_files": skipped}
    write_json(run.metrics, metrics)
    if config.execution.report:
        progress(0.85, "Writing the report")
        _report(run, predictor, gathered, base, answers, metrics, warnings)
    return metrics


def _answer(predictor: Predictor, pile: Pile) -> _Answers:
    listed = pile.take(pile.is_free & (pile.groups != DISCARDED))
    features, places = torch.from_numpy(listed.features), _places(predictor, listed)
    confidences = np.where(listed.is_corrected | listed.is_copy, 1, predictor.confidences(features, places))
    return _Answers(listed, places, confidences, ProtocolAnswers.of(predictor.model, features, predictor.config))


def _save(
    run: RunFolder, predictor: Predictor, gathered: Gathered, pile: Pile, class_labels: list[str], answers: _Answers
) -> int:
    """Returns the number of skipped files."""
    with keeping_edits(run.assignments):
        pairs = zip(answers.places.tolist(), answers.confidences.tolist(), strict=True)
        write_answers(
            run.assignments, zip(answers.listed.paths, ([predictor.answer(*own)] for own in pairs), strict=True)
        )
    if predictor.config.data.labelled:
        run.write_pile(pile)
        run.journal.write(refined_labels=[*class_labels, DISCARD, NO_LABEL])
        if gathered.images:
            store_held_out(run, gathered)
    return _write_skipped(run, gathered, pile)


def _report(
    run: RunFolder, predictor: Predictor, gathered: Gathered, base: Labelled, answers: _Answers, metrics: Metrics,
    warnings: list[str],
) -> None:  # fmt: skip
    from comex_fast.report.page import write_report

    listed = answers.listed
    findings = Findings(
        predictor=predictor,
        paths=listed.paths,
        read=gathered.reader(),
        features=torch.from_numpy(listed.features),
        places=answers.places,
        confidences=answers.confidences,
        is_certain=listed.is_corrected | listed.is_copy,
        head_clusters=answers.by_protocol.as_novel,
        known=base,
        truth=listed.truth,
        test=gathered.test,
        class_names=run.read_description()["base_classes"] + gathered.novel_names,
        metrics=metrics,
        warnings=warnings + _advice(predictor.config, base, metrics["novel_classes"]),
        log=read_log(run.log),
    )
    write_report(run.report, findings, with_plots=gathered.images is not None)
    logger.info("Wrote %s", run.report)


def _classifier(run: RunFolder, config: Config, model: Model, pile: Pile, class_labels: list[str]) -> Predictor:
    num_base = config.data.classes.base
    if not config.is_open:
        return Predictor(model, config, Naming.of(class_labels, num_base))
    recognition = fit_recognition(model, config, pile, class_labels)
    write_tensors(run.classifier, recognition.state_dict())
    return Predictor(model, config, Naming.of(class_labels, num_base, recognition.is_in_use.tolist()), recognition)


def _places(predictor: Predictor, listed: Pile) -> np.ndarray:
    """Each image's place in the predictor's labels, or -1."""
    naming = predictor.naming
    if predictor.recognition is None:  # Merged clusters add their probabilities, so the likeliest group is not enough.
        return predictor.places(torch.from_numpy(listed.features))
    places = np.array(naming.label_of)[listed.groups]
    return np.where((listed.groups < 0) | (places == len(naming.labels)), -1, places)


def _write_skipped(run: RunFolder, gathered: Gathered, pile: Pile) -> int:
    """With the files that `refine --add` could not read. Returns the number of all."""
    own = run.read_skipped() if gathered.skipped is None else gathered.skipped
    skipped = own | run.journal.note("skipped", {})
    for path in skipped.keys() & set(pile.paths):  # It has been mended and added since.
        del skipped[path]
    write_csv(run.skipped, ["path", "reason"], sorted(skipped.items()))
    return len(skipped)


def _metrics(run: RunFolder, predictor: Predictor, gathered: Gathered, base: Labelled, answers: _Answers) -> Metrics:
    listed, places, _, on_pile = answers
    config, is_scored = predictor.config, ~listed.is_copy
    pile = Labelled(torch.from_numpy(listed.features), listed.truth).take(is_scored)
    metrics = score_run(
        predictor, pile, on_pile.take(is_scored), places[is_scored], gathered.test, gathered.novel_names
    )
    if gathered.manifest is not None:
        metrics |= score_baselines(predictor, base, pile, _earlier_clusterings(run, gathered, listed.take(is_scored)))
    else:
        with suppress(InputError, FileNotFoundError):
            earlier = read_json(run.metrics)
            has_test = run.held_out.exists()
            metrics = earlier | {
                name: metrics[name]
                for name in metrics
                if has_test or name.startswith("unlabelled") or name not in earlier
            }
    found = len(np.unique(places[places >= predictor.naming.num_base])) if config.is_open else config.data.classes.novel
    metrics = metrics if found else without_novel_classes(metrics)
    return metrics | {"novel_classes": found, **config.made_by, **run.ledger.as_metrics()}


def _earlier_clusterings(run: RunFolder, gathered: Gathered, scored: Pile) -> dict[str, np.ndarray]:
    """They were made during training, so they have no answer for a photo that came later."""
    assert gathered.manifest is not None
    places, survey = gathered.manifest.pile_places(scored.digests), read_survey(run.survey)
    if (places[scored.truth != UNKNOWN] < 0).any():
        return {}
    stored = {"kmeans": read_clusters(run.kmeans), "first_clusters": read_clusters(run.first_clusters)}
    stored["survey"] = survey and survey.labels
    return {name: clusters[places] for name, clusters in stored.items() if clusters is not None}


def _advice(config: Config, base: Labelled, novel_classes: int) -> list[str]:
    """Tuning has gained where a large share of many classes is known, and the encoder confuses even those."""
    known, is_frozen = config.data.classes.base, config.preset == "frozen" and config.recipe != "tuned"
    if not (is_frozen and config.data.labelled and known >= max(_MANY_CLASSES, novel_classes / 2)):
        return []
    if mean_average_precision(normalize(base.features, dim=-1), base.labels) > _CLEAR_PRECISION:
        return []
    return ["Many classes are known, and the encoder confuses some of them, so --recipe tuned is likely to help"]


def _warn(run: RunFolder, predictor: Predictor, gathered: Gathered, answers: _Answers, skipped: int) -> list[str]:
    """Returns the warnings for the report."""
    config, (listed, places, _, on_pile) = predictor.config, answers
    (num_base, count), head_clusters = config.data.classes, on_pile.as_novel[predictor.head]
    warnings, survey = list(gathered.notes), read_survey(run.survey)
    if survey and not survey.novel_classes and not (places >= num_base).any():
        warnings.append("No novel class was found; --num-novel-classes N asks for N of them")
    elif config.has_heads and np.array_equal(listed.groups, listed.first_groups):
        warnings += filter(
            None, [collapse_warning(head_clusters[listed.groups >= num_base] if survey else head_clusters, count)]
        )
    if run.guard.exists() and not config.architecture.token_views:
        warnings.append("A trial on known classes showed no gain from tuning, so the run keeps the frozen features")
    if rejected := int((places < 0).sum()):
        warnings.append(f"{rejected} images seem to be of no class; {run.assignments.name} has them as rejected")
    if skipped:
        warnings.append(f"{skipped} files were skipped; {run.skipped.name} in the run's folder says why")
    for warning in warnings:
        logger.warning("%s", warning)
    if config.data.labelled and (missing := describe_missing(listed, listed.is_free)):
        logger.warning("%s, and `comex-fast refine %s --add FOLDER` finds them in another", missing, run)
        warnings.append(describe_missing(listed, listed.is_free, with_places=False))
    return warnings
