"""SimGCD (Wen, Zhao and Qi, ICCV 2023): prototypes for all classes, self-distillation, and two contrastive terms.

Its unlabelled rows may be of known classes too, so it trains on the whole pile.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from comex_fast.config import Architecture, Objective
from comex_fast.method.experts import Experts, Logits, Pair, point_at_centres, unit_prototypes
from comex_fast.method.objective import Outcome, Pretraining
from comex_fast.ops import Ops

_LABELLED_WEIGHT = 0.35
_TEACHER_FIRST, _TEACHER_LAST, _TEACHER_SHARE = 0.07, 0.04, 0.15
_CLASS_TEMPERATURE, _VIEW_TEMPERATURE = 0.07, 1.0


class Prototypes(Experts):
    """One head of class experts, whose novel prototypes read the features themselves."""

    def _add_parts(self, feature_dim: int, architecture: Architecture) -> None:
        hidden = architecture.hidden_dim
        self.clusters, self.base_batch = self.clusters[:1], None
        self.novel = nn.ParameterList([unit_prototypes(1, self.num_novel, feature_dim)])
        layers = nn.Linear(feature_dim, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU()
        self.projector = nn.Sequential(*layers, nn.Linear(hidden, architecture.proj_dim))

    def forward(self, features: Tensor, ops: Ops) -> tuple[list[Logits], Tensor]:
        """features [V, N, D] -> the logits, and the projections [V, N, P]"""
        logits = ops.cosine_logits(features.flatten(0, 1), torch.cat([self.base_class, self.novel[0][0]]))
        base, novel = logits.unflatten(0, features.shape[:2]).split([self.num_base, self.num_novel], -1)
        return [Logits(Pair(base, novel[None]), None)], self.projector(features)

    @torch.no_grad()
    def start_from(self, features: Tensor, clusterings: list[Tensor]) -> None:
        units = normalize(features, dim=-1)
        point_at_centres(self.novel[0], (units - units.mean(0))[None], clusterings[0])


class SimGcd(Pretraining):
    progress: Tensor
    """The share of the steps that are done. It is on the device, so that a replayed graph moves it too."""

    def __init__(self, experts: Experts, settings: Objective, ops: Ops, steps: int) -> None:
        super().__init__(experts, settings, ops)
        self.steps = max(1, steps)
        self.register_buffer("progress", torch.zeros(()))

    def trained_parameters(self) -> list[nn.Parameter]:
        return list(self.experts.parameters())

    def forward(self, features: Tensor, labels: Tensor) -> Outcome:
        """features [2, Nb + Nn, D], labels [Nb]"""
        ((experts, _),), projections = self.experts(features, self.ops)
        with torch.autocast(features.device.type, enabled=False):
            cosines, units = torch.cat([experts.base, experts.novel[0]], -1), normalize(projections.float(), dim=-1)
            logs, known = (cosines / self.settings.temperature).log_softmax(-1), len(labels)
            cooled = (self.progress / _TEACHER_SHARE).clamp(max=1)
            teacher = (cosines.detach().flip(0) / (_TEACHER_FIRST + cooled * (_TEACHER_LAST - _TEACHER_FIRST))).softmax(
                -1
            )
            self.progress += 1 / self.steps

            mean, rows = logs.exp().mean((0, 1)), torch.arange(features.shape[1], device=labels.device)
            unevenness = (mean * (mean * len(mean)).log()).sum()
            of_all = -(teacher * logs).sum(-1).mean() + self.settings.entropy_weight * unevenness
            of_all += _contrast(units, rows, _VIEW_TEMPERATURE)
            of_labelled = cross_entropy(logs[:, :known].flatten(0, 1), labels.repeat(2))
            of_labelled += _contrast(units[:, :known], labels, _CLASS_TEMPERATURE)
            loss = (1 - _LABELLED_WEIGHT) * of_all + _LABELLED_WEIGHT * of_labelled
        return Outcome(loss, loss.detach()[None])


def _contrast(units: Tensor, kinds: Tensor, temperature: float) -> Tensor:
    """Each of the unit rows [V, N, P] must pick out the others of its kind [N] from all the others."""
    units, kinds = units.flatten(0, 1), kinds.repeat(len(units))
    is_itself = torch.eye(len(units), dtype=torch.bool, device=units.device)
    logs = (units @ units.T / temperature).masked_fill(is_itself, -torch.inf).log_softmax(-1)
    is_kin = (kinds[:, None] == kinds) & ~is_itself
    return -(logs.masked_fill(~is_kin, 0).sum(1) / is_kin.sum(1)).mean()
