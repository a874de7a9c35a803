"""SimGCD (Wen, Zhao and Qi, ICCV 2023): prototypes for all classes, self-distillation, and two contrastive terms.

Its unlabelled rows may be of known classes too, so it trains on the whole pile.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from comex_fast.methods.batch import Batch
from comex_fast.methods.experts import Experts, Logits, Pair, point_at_centres, unit_prototypes
from comex_fast.methods.method import Method, Setup
from comex_fast.methods.ops import Ops
from comex_fast.settings.groups import Architecture

_COOLING_SHARE = 0.15


class Prototypes(Experts):
    """One head of class experts, whose novel prototypes read the features themselves."""

    def _add_parts(self, feature_dim: int, architecture: Architecture) -> None:
        hidden = architecture.hidden_dim
        self.clusters, self.base_batch = self.clusters[:1], None
        self.novel = nn.ParameterList([unit_prototypes(1, self.num_novel, feature_dim)])
        layers = nn.Linear(feature_dim, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU()
        self.projector = nn.Sequential(*layers, nn.Linear(hidden, architecture.proj_dim))

    def forward(self, features: Tensor, ops: Ops) -> tuple[list[Logits], Tensor]:
        """features [V, N, D] -> the logits, and the projections [1, 1, 1, V, N, P]"""
        logits = ops.cosine_logits(features.flatten(0, 1), torch.cat([self.base_class, self.novel[0][0]]))
        base, novel = logits.unflatten(0, features.shape[:2]).split([self.num_base, self.num_novel], -1)
        return [Logits(Pair(base, novel[None]), None)], self.projector(features)[None, None, None]

    @torch.no_grad()
    def start_from(self, features: Tensor, clusterings: list[Tensor]) -> None:
        units = normalize(features, dim=-1)
        point_at_centres(self.novel[0], (units - units.mean(0))[None], clusterings[0])


class SimGcd(Method):
    name, experts_type, takes_whole_pile = "simgcd", Prototypes, True
    progress: Tensor
    """The share of the steps that are done. It is on the device, so that a replayed graph moves it too."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.register_buffer("progress", torch.zeros(()))

    def after_step(self) -> None:
        self.progress += 1 / max(1, self.setup.steps)

    def loss(self, batch: Batch) -> Tensor:
        settings, labels, known = self.settings, batch.labels, len(batch.labels)
        (first, last), (of_classes, of_views) = settings.teacher_temperatures, settings.contrast_temperatures
        with torch.autocast(labels.device.type, enabled=False):
            cosines, units = batch.logits[0], batch.projections[0]
            logs = (cosines / settings.temperature).log_softmax(-1)
            temperature = first + (self.progress / _COOLING_SHARE).clamp(max=1) * (last - first)
            teacher = (cosines.detach().flip(0) / temperature).softmax(-1)

            mean, rows = logs.exp().mean((0, 1)), torch.arange(units.shape[1], device=labels.device)
            unevenness = (mean * (mean * len(mean)).log()).sum()
            of_all = -(teacher * logs).sum(-1).mean() + settings.entropy_weight * unevenness
            of_all += _contrast(units, rows, of_views)
            of_labelled = cross_entropy(logs[:, :known].flatten(0, 1), labels.repeat(2))
            of_labelled += _contrast(units[:, :known], labels, of_classes)
            return (1 - settings.labelled_weight) * of_all + settings.labelled_weight * of_labelled


def _contrast(units: Tensor, kinds: Tensor, temperature: float) -> Tensor:
    """Each of the unit rows [V, N, P] must pick out the others of its kind [N] from all the others."""
    units, kinds = units.flatten(0, 1), kinds.repeat(len(units))
    is_itself = torch.eye(len(units), dtype=torch.bool, device=units.device)
    logs = (units @ units.T / temperature).masked_fill(is_itself, -torch.inf).log_softmax(-1)
    is_kin = (kinds[:, None] == kinds) & ~is_itself
    return -(logs.masked_fill(~is_kin, 0).sum(1) / is_kin.sum(1)).mean()
