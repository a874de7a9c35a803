import numpy as np
import pytest

from comex_fast import InputError
from comex_fast.data.batching.sampling import Sampler
from comex_fast.data.task import Task
from comex_fast.settings.groups import Schedule


def sampler(base, novel, ranks=1, **schedule):
    task = Task(
        None, np.arange(base), np.arange(base) % 7, base + np.arange(novel), [], [], indices=np.arange(base + novel)
    )
    return Sampler.for_discovery(task, Schedule(**schedule), ranks)


@pytest.mark.parametrize(
    ("base", "novel", "settings", "expected"),
    [
        (40_000, 10_000, {}, (205, 51, 195)),
        (1_130_000, 39_000, {"base_share": 0.5}, (128, 128, 8828)),
        (30, 50, {}, (30, 50, 1)),
        (5000, 2, {}, (255, 1, 19)),
        (5000, 20, {"base_share": 0.5}, (236, 20, 21)),
        (6, 5, {"ranks": 4}, (4, 4, 1)),
    ],
)
def test_rows_and_steps(base, novel, settings, expected):
    made = sampler(base, novel, **settings)
    assert (made.base_rows, made.novel_rows, made.steps_per_epoch) == expected


def test_an_epoch_is_one_pass_over_the_base_set_while_the_novel_set_cycles():
    made = sampler(40, 10, batch_size=8, base_share=0.5)
    draws = list(made.draws(0, 30))
    epochs = np.array([draw.rows for draw in draws]).reshape(3, 10, 8)
    assert all(sorted(epoch[:, :4].flat) == list(range(40)) for epoch in epochs)
    assert set(epochs[..., 4:].flat) == set(range(40, 50))
    assert len({epoch.tobytes() for epoch in epochs}) == 3
    assert all(len(set(draw.rows)) == 8 and np.array_equal(draw.labels, draw.rows[:4] % 7) for draw in draws)


def test_a_step_is_the_same_wherever_the_run_starts():
    def steps(start, seed=0):
        return [
            (draw.epoch, draw.rows.tolist(), draw.rng.random())
            for draw in sampler(40, 10, batch_size=8, seed=seed).draws(start, 20)
        ]

    assert steps(0)[9:] == steps(9) != steps(9, seed=1)
    assert len({number for _, _, number in steps(0)}) == 20


def test_a_batch_must_divide_among_the_ranks():
    with pytest.raises(InputError, match="multiple of the 3 processes"):
        sampler(400, 100, ranks=3)
