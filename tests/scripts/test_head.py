"""A small set's head is fitted to the frozen features, and the rest is fine-tuned only where that pays."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import launch_command, logged, refusal, results, rewind, run, script, script_file, train, weight_gap, words
from made_data import class_folders
from safetensors.torch import load_file, save_file
from sklearn.linear_model import Ridge

from common import pretrained
from common.pretrained import head

FLAGS = "--recipe transfer --pretrained source --image-size 32 --data photos"
RUN = Path("run")


@pytest.fixture(autouse=True)
def backbone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    class_folders(Path("photos"), ["red", "green", "blue"], each=15)
    Path("source").mkdir()
    torch.manual_seed(0)
    save_file(weights := timm.create_model("test_convnext").state_dict(), "source/model.safetensors")
    Path("source/config.json").write_text(json.dumps({"architecture": "test_convnext"}))
    return weights


@pytest.mark.parametrize("width", [8, 50])
def test_the_head_is_ridge_regressions_by_the_smaller_system(width, monkeypatch):
    sides = []
    cholesky = torch.linalg.cholesky
    monkeypatch.setattr(torch.linalg, "cholesky", lambda matrix: sides.append(len(matrix)) or cholesky(matrix))
    rng = np.random.default_rng(0)
    features, targets, weights = rng.normal(2, size=(30, width)), rng.random((30, 3)), rng.random(30)
    (slopes,), (offsets,) = head.fit_ridge(*map(torch.tensor, (features, targets, weights, np.array([0.5]))))
    variance = np.cov(features.T, aweights=weights, ddof=0).diagonal().mean()
    expected = Ridge(0.5 * variance * weights.sum()).fit(features, targets, weights)
    assert np.allclose(slopes.T, expected.coef_) and np.allclose(offsets[0], expected.intercept_)
    assert sides == [min(30, width)]


@pytest.mark.parametrize("signal", [0, 0.3])
def test_its_probabilities_are_as_sure_as_it_is_right(signal):
    torch.manual_seed(0)
    labels = torch.arange(2400) % 3
    features = torch.randn(2400, 100).double() + signal * torch.randn(3, 100)[labels] * (torch.arange(100) < 20)
    fit = head.solve(features[:400], labels[:400], torch.ones(400).double(), torch.arange(400) % 5, 3)
    chances, guesses = (features[400:] @ fit.state["weight"].T + fit.state["bias"]).softmax(1).max(1)
    accuracy = (guesses == labels[400:]).double().mean().item()
    assert chances.mean().item() == pytest.approx(accuracy, abs=0.08) == fit.accuracy


def test_an_easy_set_leaves_the_backbone_as_it_is(backbone):
    outcome = train("cifar100", RUN, FLAGS)
    assert (outcome["options"]["head"], outcome["steps"], outcome["validation"]["accuracy"]) == ("only", 1, 1)
    assert outcome["validation"]["loss"] < 0.2
    changed = {name for name, each in load_file(RUN / "model.safetensors").items() if not each.equal(backbone[name])}
    assert changed == {"head.fc.weight", "head.fc.bias"}


def test_fine_tuning_starts_from_the_head_and_resumes_without_the_features(monkeypatch):
    flags = FLAGS, "--epochs 3 --checkpoint-period 1"
    assert train("cifar100", RUN, *flags)["options"]["head"] == "first"
    assert (logged(RUN)[0]["step"], logged(RUN)[0]["accuracy"]) == (0, 1)
    rewind(RUN, Path("resumed"), 2)
    monkeypatch.setattr(pretrained, "fit_head", lambda *_: pytest.fail("the features were computed again"))
    assert train("cifar100", Path("resumed"), *flags)["resumed_from_step"] == 2
    assert weight_gap(RUN, Path("resumed")) == 0 and logged(RUN) == logged(Path("resumed"))


def test_where_the_features_are_not_enough_the_run_is_that_of_a_fresh_head(monkeypatch):
    train("cifar100", Path("fresh"), FLAGS, "--max-steps 2 --head fresh")
    solve = head.solve
    monkeypatch.setattr(head, "solve", lambda *given: solve(*given)._replace(accuracy=0.8, spread=0.4))
    assert train("cifar100", RUN, FLAGS, "--max-steps 2")["options"]["head"] == "fresh"
    assert weight_gap(RUN, Path("fresh")) == 0


@pytest.mark.parametrize("flag", ["--label-smoothing 0.2", "--optimizer sgd", "--weight-decay 0"])
def test_a_flag_of_the_fine_tuning_is_not_left_idle(flag, monkeypatch):
    monkeypatch.setitem(script("cifar100").RECIPES["transfer"], "min_steps", 1)
    assert train("cifar100", RUN, FLAGS, flag)["options"]["head"] == "first"


def test_a_run_that_replaces_a_similar_one_fits_its_own_head():
    train("cifar100", RUN, FLAGS, "--global-batch-size 8")
    outcome = train("cifar100", RUN, FLAGS, "--global-batch-size 4 --overwrite")
    assert outcome["global_batch_size"] == 4 and outcome["validation"]["loss"] < 0.2


def test_a_model_without_a_linear_classifier_is_named():
    flags = "--pretrained none --model compact --head only"
    assert "one linear layer" in refusal(train, "cifar100", RUN, FLAGS, flags)


@pytest.mark.slow
def test_the_head_has_the_same_bytes_on_three_processes():
    flags = FLAGS, "--bitwise --global-batch-size 8 --batch-size 4 --max-steps 2"
    for size in 1, 3:
        run(launch_command(size, script_file("cifar100"), *words(*flags), f"--output-dir on-{size}"), "log")
        assert results(Path(f"on-{size}"))["world_size"] == size
    assert weight_gap(Path("on-1"), Path("on-3")) == 0
