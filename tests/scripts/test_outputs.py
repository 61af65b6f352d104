"""The files that the tools write."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import predict, refusal, train
from loaded import QUICK, RUN, score, table
from made_data import mask_folders, noise, save, stripes
from PIL import Image

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")


def test_a_tool_replaces_only_its_own_unedited_output():
    table()
    train("regression", RUN, QUICK)
    for _ in range(2):
        predict(RUN, Path("t.csv"), out := Path("out.csv"))
    out.write_text(out.read_text() + "my note\n")
    assert "--overwrite" in refusal(predict, RUN, Path("t.csv"), out) and "my note" in out.read_text()
    predict(RUN, Path("t.csv"), out, "--overwrite")
    Path("scores").mkdir()
    Path("scores/samples.csv").write_text("mine")
    assert "samples.csv" in refusal(score, "t.csv")


def test_a_scene_is_asked_about_and_its_mask_has_a_palette():
    mask_folders(Path("masks"), [stripes(0, 1, 2, height=16)] * 5)
    train("segmentation", Path("first"), "--epochs 1 --data masks")
    mask_folders(Path("later"), [stripes(0, 2, height=16)] * 12)
    train("segmentation", run := Path("run"), "--epochs 1 --data later --pretrained first")
    assert json.loads((run / "model.json").read_text())["spec"]["mask_ids"] == [0, 1, 2]
    scene = save(Path("scene.png"), noise(0, 40, 40))
    assert "--longest-side 40" in refusal(predict, run, scene, Path("out"))
    predict(run, scene, Path("out"), "--longest-side 40")
    mask = Image.open("out/scene.png")
    assert np.asarray(mask).max() <= 2 and np.asarray(mask.convert("RGB")).max() > 100
