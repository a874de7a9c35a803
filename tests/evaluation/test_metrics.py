import numpy as np
import pytest
import torch

from comex_fast import Config
from comex_fast.encoders.encoder import Encoder
from comex_fast.evaluation.metrics import matched, score
from comex_fast.evaluation.pile import under_one_match
from comex_fast.evaluation.protocols import ProtocolAnswers
from comex_fast.methods.model import ModelWithHeads
from comex_fast.methods.ops import Ops

LABELS = np.array([0, 0, 1, 1, 2, 2, 3, 3, 3, 3])  # Two base classes, then two novel ones.


def scored(*heads, head=0):
    answers = np.array(heads)
    test = ProtocolAnswers(answers, answers % 2, answers, answers, answers, answers)
    return score(test.take(LABELS >= 2), LABELS[4:], test, LABELS, 2, head)


def test_clusters_match_classes_one_to_one():
    assert matched(np.array([0, 0, 1, 1, 2, 2]), np.array([5, 5, 5, 5, 1, 0])) == 3
    metrics = scored([0, 0, 1, 1, 3, 3, 2, 2, 2, 3])
    assert metrics["task_agnostic"] == pytest.approx({"base": 100, "novel": 500 / 6, "all": 90})
    assert metrics["task_aware"] == pytest.approx({"novel_train": 500 / 6, "novel_test": 500 / 6, "base_test": 100})


def test_a_novel_class_called_a_base_class_scores_only_the_official_way():
    metrics = scored([0, 0, 1, 1, 0, 0, 1, 1, 1, 1])
    assert metrics["task_agnostic"] == {"base": 100, "novel": 0, "all": 40}
    assert metrics["task_agnostic_official"] == {"base": 100, "novel": 100, "all": 100}


def test_swapped_base_labels_are_errors():
    metrics = scored([1, 1, 0, 0, 2, 2, 3, 3, 3, 3])
    assert metrics["task_agnostic"]["base"] == metrics["task_aware"]["base_test"] == 0
    assert metrics["nmi"]["novel_test"] == metrics["ari"]["novel_test"] == 100


def test_each_protocol_scores_its_own_answers():
    def missing(base, novel=0):
        """Wrong on this many images of each set."""
        answers = LABELS.copy()
        answers[:base], answers[10 - novel :] = 1 - answers[:base], 2
        return answers[None]

    test = ProtocolAnswers(missing(4), missing(0, 1), missing(3), missing(2, 2), missing(1), missing(0, 1))
    metrics = score(test, LABELS, test, LABELS, 2, 0)
    assert metrics["task_aware"] == pytest.approx({"base_test": 0, "novel_train": 500 / 6, "novel_test": 500 / 6})
    assert metrics["task_agnostic"] == {"base": 25, "novel": 100, "all": 70}
    assert metrics["task_agnostic_uncalibrated"] == pytest.approx({"base": 50, "novel": 400 / 6, "all": 60})
    assert metrics["task_agnostic_official"] == pytest.approx({"base": 75, "novel": 500 / 6, "all": 80})


def small_model(**settings):
    config = Config().with_settings(num_base_classes=3, num_novel_classes=4, hidden_dim=8, proj_dim=4, **settings)
    torch.manual_seed(0)
    return ModelWithHeads(Encoder(torch.nn.Identity(), 6, config.preprocessing), config), config


def test_the_head_with_the_lowest_loss_is_reported_beside_the_mean():
    model, _ = small_model()
    model.head_losses.copy_(torch.tensor([3.0, 2.9, 1.0, 3.1]))
    metrics = scored([2] * 10, [2] * 10, LABELS, [2] * 10, head=model.best_head)
    assert (metrics["head"], metrics["task_agnostic"]["all"]) == (2, 100)
    assert metrics["mean_over_heads"]["task_agnostic"]["all"] == 55


def test_each_protocol_sums_its_own_experts():
    (model, config), features = small_model(batch_expert_weight=0.5), torch.randn(1500, 6)
    answers = ProtocolAnswers.of(model, features, config)
    (base_class, novel_class), (base_batch, novel_batch) = model.experts(features[None], Ops.on("torch"))[0][0]
    base_class, novel_class, base_batch, novel_batch = (
        base_class[0],
        novel_class[2, 0],
        base_batch[0] / 2,
        novel_batch[2, 0] / 2,
    )
    base, novel = base_class + base_batch[:, :3], novel_class + novel_batch[:, 3:]
    for actual, expected in [
        (answers.as_base, base),
        (answers.as_novel, novel),
        (answers.summed, torch.cat([base_class, novel_class], 1) + base_batch + novel_batch),
        (answers.official_if_base, torch.cat([base, novel_class], 1) + base_batch + novel_batch),
        (answers.official_if_novel, torch.cat([base_class, novel], 1) + base_batch + novel_batch),
    ]:
        assert actual[2].tolist() == expected.argmax(1).tolist()


def test_old_and_new_share_one_match():
    scores = under_one_match(np.array([0, 0, 0, 0, 0, 1]), np.array([0, 0, 1, 1, 1, 2]), num_base=1)
    assert scores == pytest.approx({"all": 400 / 6, "old": 0, "new": 100})
