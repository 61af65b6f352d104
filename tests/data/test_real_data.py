"""Runs when DDP_RECIPES_TEST_DATA names a folder with cifar100/ and camvid/, or FASHION_MNIST one of IDX files."""

import os
from pathlib import Path

import pytest
from helpers import launch_command, logged, parse, refusal, results, run, script_file, train

from common.data import load_images

pytestmark = pytest.mark.slow


def folder(variable):
    return Path(os.environ.get(variable) or pytest.skip(f"{variable} is not set"))


def test_fashion_mnist_reference_accuracy_on_two_processes(tmp_path):
    run(
        launch_command(2, script_file("fashion_mnist"), "--data", folder("FASHION_MNIST"), "--output-dir", tmp_path),
        tmp_path / "log",
    )
    outcome = results(tmp_path)
    assert (outcome["world_size"], outcome["steps"], outcome["test"]["samples"]) == (2, 4690, 10000)
    assert 0.61 < outcome["test"]["accuracy"] < 0.68


def test_cifar100_is_decoded_whole():
    data = load_images(parse("cifar100", "--data", folder("DDP_RECIPES_TEST_DATA") / "cifar100"), 3, 100)
    assert [len(split) for split in (data.train, *data.evaluation)] == [40000, 10000, 10000]
    assert len(data.spec["classes"]) == 100
    assert data.train.arrays["inputs"].mean((0, 1, 2)) / 255 == pytest.approx([0.5071, 0.4865, 0.4409], abs=1e-4)


def test_camvid_needs_its_ignore_index_and_then_learns(tmp_path):
    flags = "--image-size 64x48 --epochs 2 --limit-eval 20 --data", folder("DDP_RECIPES_TEST_DATA") / "camvid"
    assert "--ignore-index 11" in refusal(train, "segmentation", tmp_path, *flags)
    assert len(train("segmentation", tmp_path, "--ignore-index 11", *flags)["validation"]["class_iou"]) == 11
    first, second = (row["miou"] for row in logged(tmp_path) if "miou" in row)
    assert 0.1 < first < second
