"""Fits a `Recognition` to a run's photos, and finds the one that a stored run has."""

import numpy as np
import torch
from torch import Tensor, nn

from comex_fast.config import Config
from comex_fast.discovery.familiarity import Familiarity
from comex_fast.errors import InputError
from comex_fast.inference.calibration import fit_readout
from comex_fast.inference.naming import Naming
from comex_fast.inference.predictor import Predictor
from comex_fast.inference.recognition import UNFAMILIAR, Recognition
from comex_fast.methods.model import Model
from comex_fast.runs.folder import RunFolder, read_tensors
from comex_fast.runs.pile import Pile

_CHUNK = 1024
# A corrected photo counts this often, so that new photos like it get its label.
_CORRECTION_WEIGHT = 10
# Another precision or another resize moves a photo's probabilities and its familiarity by less than these.
_SAFE_LEAD, _SAFE_FAMILIARITY = 0.2, 2 * UNFAMILIAR
# A picture is never taken for a remembered photo below this cosine.
_SAME_PHOTO = 0.9


def fit_recognition(model: Model, config: Config, pile: Pile, class_labels: list[str]) -> Recognition:
    """To the pile's present `groups`. Copies of labelled photos are only remembered, because they may be held out."""
    fitted, num_base = pile.take(~pile.is_copy), config.data.classes.base
    features, numbers = torch.from_numpy(fitted.features), np.arange(len(class_labels))
    was_always_empty = (numbers < sum(config.data.classes)) & ~np.isin(numbers, pile.first_groups)
    is_in_use = np.isin(numbers, pile.groups) | was_always_empty
    is_as_trained = len(class_labels) == sum(config.data.classes) and not pile.is_added.any()
    is_as_trained &= np.array_equal(fitted.groups, fitted.first_groups)
    readout = None if is_as_trained else _readout(model, fitted, len(class_labels))
    familiarity = Familiarity.fit(features, fitted.known, fitted.groups)
    recognition = Recognition(familiarity, torch.from_numpy(is_in_use), readout).to(model.device)
    naming = Naming.of(class_labels, num_base, is_in_use.tolist())
    _remember_exceptions(recognition, Predictor(model, config, naming, recognition), pile)
    return recognition


def read_recognition(run: RunFolder, model: Model, class_labels: list[str]) -> Recognition | None:
    """A run of format 1 has none stored, and so does one that has lost the file. Its pile gives one."""
    if run.classifier.exists():
        try:
            return Recognition.from_tensors(read_tensors(run.classifier))
        except KeyError:
            raise InputError(f"{run.classifier} was not written by comex-fast") from None
    if pile := run.read_pile():
        return fit_recognition(model, run.read_config(), pile, class_labels)
    if run.old_familiarity.exists():
        return Recognition(
            Familiarity(**read_tensors(run.old_familiarity)), torch.ones(len(class_labels), dtype=torch.bool)
        )
    return None


def _readout(model: Model, pile: Pile, groups: int) -> nn.Linear:
    rows = np.repeat(np.arange(len(pile)), (pile.groups >= 0) * np.where(pile.is_corrected, _CORRECTION_WEIGHT, 1))
    readout = nn.utils.skip_init(nn.Linear, pile.features.shape[1], groups, device=model.device)
    features = torch.from_numpy(pile.features[rows]).to(model.device)
    fit_readout(readout, model.whitening(features), torch.from_numpy(pile.groups[rows]))
    return readout


@torch.no_grad()
def _remember_exceptions(recognition: Recognition, predictor: Predictor, pile: Pile) -> None:
    """Each reaches half the way to the nearest photo with another label, so that it never takes one of those."""
    device, label_of = predictor.model.device, torch.tensor([*predictor.naming.label_of, -1])
    features, groups = torch.from_numpy(pile.features), torch.from_numpy(pile.groups)
    places, is_certain = label_of[groups.clamp(min=-1)], torch.from_numpy(pile.is_corrected | pile.is_copy)
    chunks = zip(features.split(_CHUNK), places.split(_CHUNK), strict=True)
    is_safe = torch.cat([_is_safe(predictor, own.to(device), place.to(device)).cpu() for own, place in chunks])
    chosen = torch.nonzero(~is_safe | is_certain)[:, 0]

    units = recognition.familiarity.space.place(features.to(device))
    places, rivals = places.to(device), [units.new_zeros(0)]
    for rows in chosen.split(_CHUNK // 4):
        rivals.append((units[rows] @ units.T).masked_fill(places[rows, None] == places, -1).amax(1))
    half_way = ((1 + torch.cat(rivals)) / 2).sqrt()
    recognition.remember(units[chosen], half_way.clamp(_SAME_PHOTO, 1 - 1e-5), groups[chosen], is_certain[chosen])
    recognition.to(device)


def _is_safe(predictor: Predictor, features: Tensor, places: Tensor) -> Tensor:
    probabilities, own = predictor(features), places.clamp(min=0)[:, None]
    lead = probabilities.gather(1, own)[:, 0] - probabilities.scatter(1, own, 0).amax(1)
    return (places >= 0) & (lead > _SAFE_LEAD) & (predictor.familiarity(features) > _SAFE_FAMILIARITY)
