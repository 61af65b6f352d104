"""The same result, exact metrics and exact resume, on 1, 2 and 3 real processes."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from group_jobs import ANY_SIZE, BATCHNORM, METRIC_SAMPLES, RESUME_STEP, RESUMED, metric_case
from helpers import logged, parse, results, run_in_groups, script, weight_gap
from made_data import class_folders, mask_folders, noise, stripes
from safetensors.torch import load_file
from sklearn import metrics as sklearn

from common.augment import preprocess
from common.data import load_images
from common.sampling import ShuffledKeys

SIZES = (1, 2, 3)
every_size = pytest.mark.parametrize("size", SIZES)
MOSTLY_IGNORED = [stripes(255), stripes(0, 1, 2, 255), stripes(255, 255, 255, 1)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("groups")
    for split in ("train", "test"):
        mask_folders(root / "mostly-ignored" / split, MOSTLY_IGNORED)
    broken = class_folders(root / "truncated") / "dog" / "1.png"
    broken.write_bytes(broken.read_bytes()[:200])
    run_in_groups("scripts/group_jobs", root, (2, 3, 1))
    for size in SIZES:
        assert results(root / str(size) / "regression")["world_size"] == size
    return root


def reports(root, size):
    return [json.loads((root / str(size) / f"report-{rank}.json").read_text()) for rank in range(size)]


@pytest.mark.parametrize(
    ("size", "variant"), [(2, ""), (3, ""), (1, "-accumulated"), (2, "-accumulated"), (3, "-accumulated")]
)
def test_the_result_is_that_of_one_process(root, size, variant):
    for name in ANY_SIZE:
        ours, alone = root / str(size) / (name + variant), root / "1" / name
        assert results(ours)["test"]["loss"] == pytest.approx(results(alone)["test"]["loss"], rel=1e-3)
        assert results(ours)["test"]["samples"] == 13
        assert [row.get("lr") for row in logged(ours)] == [row.get("lr") for row in logged(alone)]
        assert [row["loss"] for row in logged(ours)] == pytest.approx([row["loss"] for row in logged(alone)], rel=2e-3)
        if name != "segmentation":
            assert weight_gap(ours, alone) < 1e-5


@pytest.mark.parametrize("size", [2, 3])
def test_each_sample_comes_once_an_epoch_with_the_same_augmentation_and_rate(root, size):
    seen, alone = (np.array(sorted(row for report in reports(root, n) for row in report["seen"])) for n in (size, 1))
    np.testing.assert_allclose(seen, alone, rtol=1e-6)
    steps, _, keys, checksums = seen.T
    assert Counter(zip(steps // 3, keys % 65)) == {(epoch, sample): 1 for epoch in range(3) for sample in range(65)}
    assert set(keys[steps == 0] % 65) != set(keys[steps == 3] % 65), "every epoch has its own shuffle"
    assert len(set(checksums)) == len(checksums), "and its own augmentation"


@every_size
def test_unet_gradient_is_that_of_plain_pytorch_when_a_process_gets_only_ignored_pixels(root, size):
    torch.manual_seed(0)
    model = script("segmentation").UNet(3)
    images = torch.tensor(np.stack([noise(index) for index in range(3)])).permute(0, 3, 1, 2) / 255
    F.cross_entropy(model(images), torch.tensor(np.stack(MOSTLY_IGNORED)).long(), ignore_index=255).backward()
    after = load_file(root / str(size) / "gradient" / "model.safetensors")
    assert max(parameter.grad.abs().max() for parameter in model.parameters()) > 0.01
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter - after[name], parameter.grad, rtol=0, atol=1e-5)


@pytest.mark.parametrize("size", [2, 3])
def test_batchnorm_gradients_agree_where_the_forward_passes_are_the_same(root, size):
    ours, alone = (load_file(root / str(n) / "batchnorm" / "model.safetensors") for n in (size, 1))
    for name in (name for name in ours if name.endswith(("weight", "bias"))):
        torch.testing.assert_close(ours[name], alone[name], rtol=0, atol=1e-4)


@every_size
def test_batchnorm_statistics_are_those_of_plain_pytorch_taking_every_pass_in_order(root, size):
    args = parse("cifar100", BATCHNORM)
    data = load_images(args, 3, 100)
    torch.manual_seed(0)
    model = script("cifar100").build_model(args, data.spec)
    parts = (part.tolist() for batch in ShuffledKeys(76, 24, seed=0) for part in np.array_split(batch, 6))
    for keys in filter(None, parts):
        model(preprocess(data.train.__getitems__(keys * 2 if len(keys) == 1 else keys)[0], args))
    saved = load_file(root / str(size) / "statistics" / "model.safetensors")
    assert saved["0.2.num_batches_tracked"] == 3 * 6 + 4
    torch.testing.assert_close(saved, dict(model.state_dict()), rtol=1e-4, atol=1e-6)


@every_size
def test_the_reported_score_is_that_of_the_saved_weights(root, size):
    folder, args = root / str(size) / "cifar100-accumulated", parse("cifar100", RESUMED["cifar100"])
    data = load_images(args, 3, 100)
    model = script("cifar100").build_model(args, data.spec).eval()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    images, labels, _ = data.evaluation[-1].__getitems__(list(range(13)))
    loss = F.cross_entropy(model(preprocess(images, args)), labels).item()
    assert results(folder)["test"]["loss"] == pytest.approx(loss, rel=1e-5)


@every_size
@pytest.mark.parametrize("samples", METRIC_SAMPLES)
def test_metrics_equal_scikit_learns(root, size, samples):
    case = metric_case(samples)
    logits, labels = case["classes"]
    classes = {
        "accuracy": sklearn.accuracy_score(labels, logits.argmax(1)),
        "top5_accuracy": sklearn.top_k_accuracy_score(labels, logits, k=5, labels=range(7)),
        "loss": sklearn.log_loss(labels, torch.tensor(logits).double().softmax(1), labels=range(7)),
    }
    logits, masks = case["masks"]
    truth, predicted = masks[masks >= 0], logits.argmax(1)[masks >= 0]
    pixels = {
        "miou": sklearn.jaccard_score(truth, predicted, average="macro"),
        "pixel_accuracy": sklearn.accuracy_score(truth, predicted),
    }
    class_iou = dict(zip("abcd", sklearn.jaccard_score(truth, predicted, average=None)), e=None)
    guesses, values = (3 * array.astype(float) for array in case["values"])
    numbers = {
        "rmse": sklearn.root_mean_squared_error(values, guesses),
        "mae": sklearn.mean_absolute_error(values, guesses),
        "r2": sklearn.r2_score(values, guesses),
    }
    for report in reports(root, size):
        assert report["metrics"][f"masks-{samples}"]["class_iou"] == pytest.approx(class_iou)
        for task, expected in ("classes", classes), ("masks", pixels), ("values", numbers):
            scores = report["metrics"][f"{task}-{samples}"]
            assert scores["samples"] == samples
            assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-9)


@every_size
@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_run_is_bit_identical(root, size, name):
    resumed, unbroken = (root / str(size) / f"{name}-{kind}" for kind in ("resumed", "accumulated"))
    assert results(resumed)["resumed_from_step"] == RESUME_STEP
    assert weight_gap(resumed, unbroken) == 0
    assert logged(resumed) == logged(unbroken)


@pytest.mark.parametrize("name", ["fashion_mnist", "regression"])
def test_resuming_on_other_numbers_of_processes_keeps_the_global_batch(root, name):
    relayed, unbroken = root / "1" / f"{name}-relay", root / "2" / f"{name}-relay"
    assert (results(relayed)["global_batch_size"], results(relayed)["resumed_from_step"]) == (32, 7)
    assert weight_gap(relayed, unbroken) < 1e-4


@every_size
def test_a_signal_to_one_process_during_evaluation_stops_all_and_loses_nothing(root, size):
    assert [report["stop_status"] for report in reports(root, size)] == [75] * size
    stopped, unbroken = root / str(size) / "stopped", root / str(size) / "regression-accumulated"
    assert results(stopped)["resumed_from_step"] == 6
    assert weight_gap(stopped, unbroken) == 0
    assert logged(stopped) == logged(unbroken)


@every_size
def test_errors_reach_every_process(root, size):
    for report in reports(root, size):
        assert "NaN" in report["nan"]
        assert "dog/1.png" in report["truncated"]
        assert report["options"] is None if size == 1 else "seed is 0, but 1 on process 1" in report["options"]
    assert not (root / str(size) / "nan" / "results.json").exists()


def test_steps_add_no_collective_of_their_own(root):
    assert 0 < reports(root, 2)[0]["collectives"] < 600 / 5
