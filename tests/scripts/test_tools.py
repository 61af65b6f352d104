"""What predict.py draws, and what every tool must hold to."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from finished_runs import read, score
from helpers import launch_command, predict, refusal, results, run, script_file, train
from made_data import class_folders, noise, save
from PIL import Image

from common.cli.compare import compare
from common.tools.tiles import class_map_in_tiles


def test_overlays_leave_the_ids_alone_and_tiles_keep_the_photos_size(root, tmp_path):
    photo, folder = save(tmp_path / "in/large.png", noise(0, 50, 70)), root / "segmentation"
    predict(folder, photo, tmp_path / "plain")
    predict(folder, photo, tmp_path / "ids", "--overlays", tmp_path / "drawn")
    assert (tmp_path / "ids/large.png").read_bytes() == (tmp_path / "plain/large.png").read_bytes()
    assert len(Image.open(tmp_path / "drawn/large.png").getcolors(2**24)) > 1000
    predict(folder, photo, tmp_path / "tiled", "--longest-side 60")
    tiled = np.asarray(Image.open(tmp_path / "tiled/large.png"))
    assert tiled.shape == (50, 70) and (tiled != np.asarray(Image.open(tmp_path / "plain/large.png"))).any()
    assert "overwrite" in refusal(predict, folder, photo, tmp_path / "ids", "--overlays", tmp_path / "ids")


@pytest.mark.parametrize("shape", [(5, 7), (16, 24), (17, 25), (61, 100)])
def test_tiles_give_what_the_whole_picture_would(shape):
    def network(pixels):
        seen.append(pixels.shape[1] * pixels.shape[2])
        return F.avg_pool2d(pixels.permute(0, 3, 1, 2).float(), 5, 1, 2)

    pixels, seen = torch.tensor(noise(0, *shape)), []
    tiled = class_map_in_tiles(network, pixels, [24, 16])
    assert max(seen) <= 24 * 16 and (tiled == network(pixels[None])[0].argmax(0).numpy()).all()


@pytest.mark.slow
def test_prediction_under_the_launcher_is_done_once(root, tmp_path):
    flags = root / "fashion_mnist", root / "photos", "--output", tmp_path / "out.csv"
    assert run(launch_command(3, script_file("predict"), *flags), tmp_path / "log").count("Wrote") == 1
    assert len(read(tmp_path / "out.csv")) == 42


def test_no_tool_prints_the_escape_sequences_in_a_users_names(tmp_path, capsys):
    photos = class_folders(tmp_path / "photos", ["a\x1b[2J", "b\x1b[2J"], each=5)
    train("fashion_mnist", tmp_path / "run", "--image-size 4 --lr 0 --epochs 1 --data", photos)
    score(tmp_path / "run", photos, tmp_path / "scores")
    assert "never predicted" in (printed := capsys.readouterr().out.rpartition("Weights:")[2]) and "\x1b" not in printed
    outcome = results(tmp_path / "run")
    outcome["validation"]["recall of a\x1b[2J"] = 0.5
    (tmp_path / "run/results.json").write_text(json.dumps(outcome))
    compare([tmp_path / "run"])
    assert "recall of a\\x1b[2J" in capsys.readouterr().out
