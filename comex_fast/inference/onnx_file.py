"""A classifier as one ONNX file, from a picture's pixels to its labels' probabilities."""

import json
import logging
import warnings
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from comex_fast.data.batching.colour import standardise
from comex_fast.errors import TrainingError, import_extra
from comex_fast.inference.classifier import Classifier
from comex_fast.settings.groups import Preprocessing

_OPSET = 18  # The first whose Resize can antialias.
_PILLOW_RESIZE = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
# The two resizes round differently, so a pixel here and there is one level apart. With DINOv2-small, that moved a
# confidence by at most 0.003 on 74 photos.
TOLERANCE = 0.02


class _Deployed(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.predictor, self.can_reject = classifier.predictor, _can_reject(classifier)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        encoder = self.predictor.model.encoder
        crops = _evaluation_crops(images, encoder.preprocessing)
        features = encoder(standardise(crops, encoder.preprocessing))
        probabilities = self.predictor(features)
        if self.predictor.recognition is None:
            return (probabilities if self.can_reject else probabilities[:, :-1],)
        familiarity, columns = self.predictor.recognition(features), probabilities.shape[1]
        rejected = (torch.arange(columns) == columns - 1).float()
        return torch.where(
            familiarity[:, None] < self.predictor.default_threshold, rejected, probabilities
        ), familiarity


def _can_reject(classifier: Classifier) -> bool:
    """Then the file has a last label that is blank, so that the likeliest label is always `predict`'s."""
    predictor = classifier.predictor
    return predictor.recognition is not None or len(classifier.labels) in predictor.naming.label_of


def onnx_file(classifier: Classifier) -> bytes:
    """The file's content. It is run in onnxruntime first, and refused if it answers unlike `classifier`."""
    onnxruntime = import_extra("onnxruntime", "export")
    import_extra("onnxscript", "export")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("height"), 2: torch.export.Dim("width")}
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Deployed(classifier).eval(),
                (torch.zeros(2, 37, 41, 3, dtype=torch.uint8),),
                input_names=["images"],
                output_names=["probabilities"] + ["familiarity"] * (classifier.predictor.recognition is not None),
                dynamic_shapes=(sizes,),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        encoder = classifier.config.architecture.encoder
        raise TrainingError(f"torch cannot export {encoder} to ONNX: {error.__cause__ or error}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
        for value in node.outputs:
            if not value.is_graph_output():  # The crop was traced with the whole picture's shape.
                value.shape = None
    program.model.metadata_props.update(_metadata(classifier))
    content = program.model_proto.SerializeToString()

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for picture in _trial_pictures():
        probabilities, *familiarity = (output[0] for output in session.run(None, {"images": picture[None]}))
        (answer,) = classifier.predict(Image.fromarray(picture))
        if answer.label and not (familiarity and probabilities[-1] == 1):
            gap = abs(probabilities[classifier.labels.index(answer.label)] - answer.confidence)
        else:  # A rejected picture has no confidence there, and one at the threshold may fall to either side.
            gap = abs(familiarity[0] - classifier.familiarity(Image.fromarray(picture))[0]) if familiarity else 0
        if not gap <= TOLERANCE:
            raise TrainingError(f"in onnxruntime an answer differs by {gap:.3f}, so nothing was written")
    return content


def _evaluation_crops(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """uint8 [N, H, W, 3] -> [N, 3, S, S] from 0 to 255: `crops.evaluation_crops` and `cut`, as ONNX operators."""
    size, count = preprocessing.image_size, images.shape[0]
    shape = torch.onnx.ops.symbolic("Shape", [images], dtype=torch.int64, shape=[4])
    side = (shape[1:3].min().double() * preprocessing.centre_crop).round().clamp(min=1).long()[None]
    starts, own = (shape[1:3] - side) // 2, torch.tensor([size])
    slicing = [images, starts, starts + side, torch.tensor([1, 2])]
    pixels = torch.onnx.ops.symbolic("Slice", slicing, dtype=torch.uint8, shape=images.shape).float()
    mode = "cubic" if preprocessing.interpolation == "bicubic" else "linear"
    attributes: dict[str, Any] = {**_PILLOW_RESIZE, "mode": mode}
    pixels = pixels.permute(0, 3, 1, 2)
    for height, traced in (side, images.shape[1]), (own, size):  # Across, then down, as Pillow.
        resizing = [pixels, None, None, torch.cat([shape[:1], shape[3:], height, own])]
        traced_shape = [count, 3, traced, size]
        pixels = torch.onnx.ops.symbolic("Resize", resizing, attributes, dtype=torch.float32, shape=traced_shape)
        pixels = (pixels + 0.5).floor().clamp(0, 255)
    return pixels


def _metadata(classifier: Classifier) -> dict[str, str]:
    places = [*range(len(classifier.labels)), *[-1] * _can_reject(classifier)]
    answers = [classifier.predictor.answer(place, 0) for place in places]
    return {
        "labels": json.dumps([answer.label for answer in answers]),
        "kinds": json.dumps([answer.kind for answer in answers]),
        "input": "Upright RGB pictures of any one size, as uint8 [batch, height, width, 3]. The graph resizes them.",
        "preprocessing": json.dumps(vars(classifier.model.encoder.preprocessing)),
    }


def _trial_pictures() -> list[np.ndarray]:
    coarse = np.random.default_rng(0).integers(256, size=(3, 6, 7, 3), dtype=np.uint8)
    sizes = (32, 32), (301, 200), (150, 233)
    return [np.array(Image.fromarray(pixels).resize(size)) for pixels, size in zip(coarse, sizes, strict=True)]
