"""`export`: a run's weights in another program's format."""

import logging
from pathlib import Path

import torch

from comex_fast.errors import InputError
from comex_fast.files import replacing
from comex_fast.inference.classifier import Classifier
from comex_fast.inference.onnx_file import onnx_file
from comex_fast.method.model import build_model
from comex_fast.method.official_names import PRETRAINED_MODULES, official_state
from comex_fast.runs.folder import RunFolder

logger = logging.getLogger(__name__)


def export_onnx(path: str | Path, out: Path) -> None:
    RunFolder(path).check_output(out)
    classifier = Classifier(path)
    content = onnx_file(classifier)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as file:
        file.write(content)
    logger.info("Wrote %s, with %d labels. In onnxruntime it answers as predict does", out, len(classifier.labels))


def export_official(path: str | Path, out: Path) -> None:
    """Write a .cp file. Before discovery has finished, it is a pretraining one: the encoder and base classifier."""
    run = RunFolder(path)
    run.check_output(out)
    config, finished = run.read_config(), run.model.exists()
    if not (finished or run.pretrained.exists()):
        raise InputError(f"{run.path} has not finished pretraining; run its train command again to resume")
    model = build_model(config)
    (run.load_model if finished else run.load_pretraining)(model)
    state = {
        name: tensor
        for name, tensor in official_state(model).items()
        if finished or name.startswith(PRETRAINED_MODULES)
    }
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as file:
        torch.save(state, file)
    logger.info("Wrote %d tensors to %s", len(state), out)
    if config.prediction.calibrate or config.architecture.whiten:
        logger.warning("That format has no place for this run's calibration or whitening, so they are left out")
    if config.architecture.encoder != "resnet18":
        logger.warning("The official code builds only resnet18, so it cannot use this %s", config.architecture.encoder)
