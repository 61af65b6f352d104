"""What a run says, and where it can say it."""

import os
import sys

from helpers import run, script_file, train, words
from made_data import class_folders

from common.errors import a_few


def test_a_long_path_keeps_its_end():
    assert a_few(["very/" * 40 + "photo_17.png"]).endswith("/photo_17.png")


def test_a_terminal_that_is_not_utf_8_stops_no_run(tmp_path):
    photos = class_folders(tmp_path / "photos", ["chat", "собака"])
    flags = words("--epochs 1 --data", photos, "--output-dir", tmp_path / "run")
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert "\\u0441" in run([sys.executable, script_file("fashion_mnist"), *flags], tmp_path / "log", env=environment)


def test_a_head_scale_without_a_head_is_named_as_idle(tmp_path, capsys):
    flags = "--model compact --image-size 8 --epochs 1 --head-lr-scale 5 --data"
    train("cifar100", tmp_path / "run", flags, class_folders(tmp_path / "photos"))
    assert "--head-lr-scale has no effect" in capsys.readouterr().err
