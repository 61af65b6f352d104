"""Predictions, scored afresh, reproduce results.json."""

import csv
import json
import shutil

import numpy as np
import pytest
import torchvision
from helpers import predict, refusal, results, train
from made_data import class_folders, mask_folders, noise, save, stripes
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn import metrics as sklearn

from common.data.tables import cells


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def resnet18(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    save_file(torchvision.models.resnet18().state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps({"pretrained_cfg": {"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.6, 0.7]}})
    )
    return folder / "model.safetensors"


@pytest.mark.parametrize("name", ["cifar100", "fashion_mnist"])
def test_classification(tmp_path, name, resnet18):
    classes = ["=cost $5_^{ $6", "chat é"]
    for split, each in ("train", 5), ("val", 4):
        class_folders(tmp_path / "photos" / split, classes, each)
    flags = ["--pretrained", resnet18] if name == "cifar100" else []
    flags += ["--epochs 2 --image-size 20x16 --data", tmp_path / "photos"]
    scores = train(name, tmp_path / "run", *flags, draw=True)["validation"]  # as mathtext, the first name would raise
    run = shutil.move(tmp_path / "run", tmp_path / "moved")
    inputs = shutil.move(tmp_path / "photos/val", tmp_path / "new")
    shutil.rmtree(tmp_path / "photos")
    predict(run, inputs, tmp_path / "out.csv")
    rows = read(tmp_path / "out.csv")
    assert len(rows) == 8 and {row["prediction"] for row in rows} <= {"'" + classes[0], classes[1]}
    right = np.array([row["prediction"].lstrip("'") in row["path"] for row in rows])
    confidence = np.array([float(row["confidence"]) for row in rows])
    assert right.mean() == scores["accuracy"]
    assert -np.log(np.where(right, confidence, 1 - confidence)).mean() == pytest.approx(scores["loss"], rel=1e-3)

    (inputs / "broken.jpg").touch()
    assert "broken.jpg" in refusal(predict, run, inputs, tmp_path / "rest.csv", "--best")
    assert len(read(tmp_path / "rest.csv")) == 8
    predict(run, photo := inputs / classes[1] / "0.png", tmp_path / "one.csv")
    assert len(read(tmp_path / "one.csv")) == 1 and "overwrite" in refusal(predict, run, photo, photo)


def test_fine_tuning_starts_from_the_weights_and_their_normalisation(tmp_path, resnet18):
    flags = "--data synthetic --max-steps 1 --batch-size 2 --limit-eval 2 --lr 0 --pretrained"
    options = train("cifar100", tmp_path / "run", flags, resnet18)["options"]
    assert (options["model"], options["mean"], options["std"]) == ("resnet18", [0.1, 0.2, 0.3], [0.5, 0.6, 0.7])
    name = "layer4.1.conv2.weight"
    assert load_file(tmp_path / "run/model.safetensors")[name].equal(load_file(resnet18)[name])
    assert "is a resnet18" in refusal(train, "cifar100", tmp_path / "other", "--model resnet50", flags, resnet18)
    (tmp_path / "code.pth").write_bytes(f"cos\nmkdir\n(S'{tmp_path}/ran'\ntR.".encode())
    assert "plain weights" in refusal(train, "cifar100", tmp_path / "other", flags, tmp_path / "code.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("encoder", [False, True])
def test_segmentation_is_scored_and_predicted_at_each_images_own_size(tmp_path, encoder, resnet18):
    masks = [stripes(0, 7, 255, 9, height=20 + 3 * n, width=40 - 5 * n) for n in range(3)]
    for split in ("train", "val"):
        mask_folders(tmp_path / split, masks)
    flags = ["--recipe fast --pretrained", resnet18] if encoder else []
    flags += ["--epochs 2 --image-size 18x14 --ignore-index 255 --data", tmp_path]
    scores = train("segmentation", run := tmp_path / ".run", *flags)["validation"]
    predict(run, tmp_path / "val/images", tmp_path / ".out")
    predicted = [np.array(Image.open(tmp_path / f".out/{n}.png")) for n in range(3)]
    assert [mask.shape for mask in predicted] == [mask.shape for mask in masks]
    truth, guesses = (np.concatenate([mask.ravel() for mask in group]) for group in (masks, predicted))
    assert sklearn.jaccard_score(truth[truth < 255], guesses[truth < 255], average="macro") == pytest.approx(
        scores["miou"]
    )
    assert "overwrite" in refusal(predict, run, tmp_path / "val/images", tmp_path / "val/images")
    assert "may be yours" in refusal(predict, run, tmp_path / "val/images", tmp_path / "val/masks")
    predict(run, tmp_path / "val/images/0.png", tmp_path / ".out")  # its own files it may replace
    save(tmp_path / "val/images/0.jpg", noise(0))
    assert "would both give" in refusal(predict, run, tmp_path / "val/images", tmp_path / ".out")


def test_tables_are_predicted_in_the_targets_units(tmp_path, monkeypatch):
    a, b = np.random.default_rng(0).uniform(0, 100, (2, 120))
    lines = [f"{a[n]},{b[n]},{'uv'[n % 2]},{10 + 9 * a[n] - 2 * b[n]}\n" for n in range(120)]
    (table := tmp_path / "table.csv").write_text("a,b,kind,y\n" + "".join(lines))
    train("regression", run := tmp_path / "run", "--recipe small-table --target y --data", table)
    monkeypatch.setattr(cells, "CHUNK_ROWS", 7)
    predict(run, table, tmp_path / "out.csv")
    rows = read(tmp_path / "out.csv")
    held_out = [rows[row] for row in json.loads((run / "held_out.json").read_text())]
    actual, predicted = ([float(row[name]) for row in held_out] for name in ("y", "prediction"))
    assert len(rows) == 120 and results(run)["validation"]["r2"] > 0.99
    assert sklearn.root_mean_squared_error(actual, predicted) == pytest.approx(
        results(run)["validation"]["rmse"], rel=1e-2
    )

    (new := tmp_path / "new.csv").write_text(
        "Kind;=note;B;a;zip\nunseen;=1+1;-2,5;50;007\nu;@x;;1;-\n", encoding="utf-16"
    )
    predict(run, new, tmp_path / "out.csv")
    first, second = read(tmp_path / "out.csv")
    assert float(first.pop("prediction")) == pytest.approx(465, rel=0.25) and second["'=note"] == "'@x"
    assert first == {"Kind": "unseen", "'=note": "'=1+1", "B": "-2.5", "a": "50", "zip": "007"}

    assert "overwrite" in refusal(predict, run, table, table)
    new.write_text("a,b,kind\n1,oops,u\n")
    assert (
        "line 2, column b" in refusal(predict, run, new, tmp_path / "out.csv") and len(read(tmp_path / "out.csv")) == 2
    )
    new.write_text("a,kind\n1,u\n")
    assert "no column b" in refusal(predict, run, new, tmp_path / "out.csv")
    assert "finished run" in refusal(predict, tmp_path, new, tmp_path / "out.csv")
