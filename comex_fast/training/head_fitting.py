"""The end of discovery with stored targets: the novel experts alone learn the last clusters, from fixed features.

Without it, the heads would answer by clusters from before the encoder's last epochs, and only as far as they had learnt
them through the augmentation. The experts also learn here to answer as one for both sets.
"""

import numpy as np
import torch

from comex_fast.machine.world import World
from comex_fast.method.stored_targets import StoredDiscovery
from comex_fast.runs.folder import RunFolder
from comex_fast.training import arithmetic
from comex_fast.training.phases import Phase
from comex_fast.training.renewal import Seen

_RATE = 5e-3
# A few epochs of a small set are too few steps for its smallest class.
_FEWEST_STEPS = 200


def fit_heads(objective: StoredDiscovery, seen: Seen, phase: Phase, world: World, run: RunFolder) -> None:
    if world.is_first:
        run.ledger.enter("heads", flop=_train(objective, seen, phase))
    for tensor in objective.experts.state_dict().values():
        world.share(tensor)


def _train(objective: StoredDiscovery, seen: Seen, phase: Phase) -> int:
    """Returns its FLOP."""
    experts, sampler, task = objective.experts, phase.sampler, phase.sampler.task
    steps, rng = (
        max(_FEWEST_STEPS, phase.head_epochs * sampler.steps_per_epoch),
        np.random.default_rng([*sampler.seed, 2]),
    )
    base = rng.integers(len(seen.base), size=(steps, sampler.base_rows))
    novel = rng.integers(len(task.novel), size=(steps, sampler.novel_rows))
    columns = [task.base_labels[seen.base][base], novel]
    if sampler.tells_rows:
        rows = np.hstack([task.base[seen.base][base], task.novel[novel]])
        columns += [task.indices[rows], np.full((steps, 1), phase.epochs - 1)]
    device = objective.targets.device
    places, labels = (torch.from_numpy(np.hstack(own)).to(device) for own in ([base, len(seen.base) + novel], columns))

    features = seen.features.to(device)
    optimiser = torch.optim.Adam([*experts.novel, *experts.projectors.parameters()], _RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    objective.train()

    def take(step: int) -> None:
        objective.loss_as_one(features[places[step]][None], labels[step]).backward()
        optimiser.step()
        schedule.step()
        objective.zero_grad()
        experts.normalise_prototypes()

    each_step = arithmetic.count(lambda: take(0))
    for step in range(1, steps):
        take(step)
    return steps * each_step
