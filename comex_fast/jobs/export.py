"""`export`: a run's weights in another program's format."""

import io
import json
import logging
from pathlib import Path

import torch
from torch import Tensor, nn

from comex_fast.encoders.encoder import Encoder
from comex_fast.errors import InputError
from comex_fast.inference.classifier import Classifier
from comex_fast.inference.onnx_file import onnx_file
from comex_fast.io.files import own_output, replacing
from comex_fast.methods.model import ModelWithHeads, encoder_for
from comex_fast.methods.official_names import PRETRAINED_MODULES, official_state
from comex_fast.runs.folder import RunFolder
from comex_fast.runs.pretraining import SeenLabels

logger = logging.getLogger(__name__)


def export_onnx(path: str | Path, out: Path) -> None:
    RunFolder(path).check_output(out)
    classifier = Classifier(path)
    content = onnx_file(classifier)
    with own_output(out), replacing(out) as file:
        file.write(content)
    logger.info("Wrote %s, with %d labels. In onnxruntime it answers as predict does", out, len(classifier.labels))


def export_encoder(path: str | Path, out: Path) -> None:
    RunFolder(path).check_output(out)
    if out.suffix != ".pt2":
        raise InputError(f"--out must name a .pt2 file, not {out}")
    encoder = Classifier(path).model.encoder
    content = _standalone_encoder(encoder)
    with own_output(out), replacing(out) as file:
        file.write(content)
    size = encoder.preprocessing.image_size
    logger.info("Wrote %s. torch.export.load(...).module() takes [N, 3, %d, %d] from 0 to 1", out, size, size)


def export_official(path: str | Path, out: Path) -> None:
    """Write a .cp file. Before discovery has finished, it is a pretraining one: the encoder and base classifier."""
    run = RunFolder(path)
    run.check_output(out)
    config, finished = run.read_config(), run.model.exists()
    if not (finished or run.pretrained.exists()):
        raise InputError(f"{run.path} has not finished pretraining; run its train command again to resume")
    if finished and not config.has_heads:
        raise InputError(f"{run} has no heads, because the survey gave its labels; export it as onnx or encoder")
    model = ModelWithHeads(encoder_for(config), config)
    (run.load_model if finished else run.load_pretraining)(model)
    state = {
        name: tensor
        for name, tensor in official_state(model).items()
        if finished or name.startswith(PRETRAINED_MODULES)
    }
    with own_output(out), replacing(out) as file:
        torch.save(SeenLabels.of_run(run).noted_in(state), file)
    logger.info("Wrote %d tensors to %s", len(state), out)
    if finished and (config.prediction.calibrate or config.architecture.whiten):
        logger.warning("That format has no place for this run's calibration or whitening, so they are left out")
    if config.architecture.encoder == "resnet18" and config.preprocessing.is_small:
        logger.warning("Its stem neither strides nor pools, as torchvision's does. --format encoder keeps the layers")
    if config.architecture.encoder != "resnet18":
        logger.warning("The official code builds only resnet18, so it cannot use this %s", config.architecture.encoder)


class _Standalone(nn.Module):
    """Floats from 0 to 1 [N, 3, S, S] -> features [N, D]"""

    mean: Tensor
    std: Tensor

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        for name in "mean", "std":
            self.register_buffer(name, torch.tensor(getattr(encoder.preprocessing, name)).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder((images - self.mean) / self.std)


def _standalone_encoder(encoder: Encoder) -> bytes:
    """What `torch.export.load` reads. It holds the layers too, so the weights cannot land in another network."""
    size, content = encoder.preprocessing.image_size, io.BytesIO()
    example, batch = torch.zeros(2, 3, size, size), {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(
        _Standalone(encoder).eval().requires_grad_(False), (example,), dynamic_shapes=(batch,)
    )
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It has this machine's paths.
    torch.export.save(program, content, extra_files={"preprocessing.json": json.dumps(vars(encoder.preprocessing))})
    return content.getvalue()
