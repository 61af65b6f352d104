"""The scores."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn

from common.metrics import ClassificationMetrics, RegressionMetrics, SegmentationMetrics


def test_macro_f1_and_recall_equal_scikit_learns_and_the_examples_are_spread():
    rng, metrics = np.random.default_rng(0), ClassificationMetrics({"classes": list("abcdefgh")})
    truth = np.sort(rng.integers(0, 6, 300))  # g is only predicted, and h is neither
    logits = rng.normal(size=(300, 8)) + 2 * np.eye(8)[truth] - 99 * np.eye(8)[7]
    for part in np.array_split(np.arange(300), 7):
        metrics.add(torch.tensor(logits[part]), torch.tensor(truth[part]), torch.zeros(len(part), 2, 2, 1))
    scores, recall = metrics.scores(), sklearn.recall_score(truth, logits.argmax(1), labels=range(6), average=None)
    assert scores["macro_f1"] == pytest.approx(sklearn.f1_score(truth, logits.argmax(1), average="macro"))
    assert scores["class_recall"] == pytest.approx(dict(zip("abcdef", recall), g=None, h=None))
    shown = [(label, label == guess) for _, label, guess in metrics._choose_examples(metrics.examples)]
    assert sorted(shown) == [(label, right) for label in range(6) for right in (False, True)]


def test_the_class_scores_are_scikit_learns():
    truth, guesses = np.random.default_rng(0).integers(3, size=(2, 60))
    found = ClassificationMetrics({"classes": list("abc")})
    found.add_measured(torch.zeros(60), torch.tensor(truth), torch.tensor(guesses), torch.zeros(60))
    scores = found.scores()
    assert scores["confusion"] == sklearn.confusion_matrix(truth, guesses).tolist()
    for name, function in ("class_precision", sklearn.precision_score), ("class_f1", sklearn.f1_score):
        assert list(scores[name].values()) == pytest.approx(function(truth, guesses, average=None))


def test_dice_is_the_pixels_f1_and_the_foreground_is_the_rarer_class():
    truth, guesses = torch.tensor(np.random.default_rng(0).random((2, 1, 9, 9)) < 0.8).long()
    found = SegmentationMetrics({"classes": ["line", "paper"]})
    found.add(torch.stack([1 - guesses, guesses], 1).float(), truth, torch.zeros(1, 9, 9, 3), truth)
    scores, f1 = found.scores(), sklearn.f1_score(truth.flatten(), guesses.flatten(), average=None)
    assert [*scores["class_dice"].values(), scores["dice"]] == pytest.approx([*f1, f1.mean()])
    assert scores["foreground_iou"] == scores["class_iou"]["line"]


def test_regression_scores_take_a_column():
    metrics = RegressionMetrics({"target": {"std": 1}})
    metrics.add(torch.arange(9.0)[:, None], torch.arange(9.0))
    assert metrics.scores()["r2"] == 1
