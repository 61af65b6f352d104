"""--pretrained RUN."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from helpers import parse, predict, results, rewind, script, train, weight_gap
from loaded import RUN, table
from made_data import class_folders, mask_folders, stripes
from safetensors.torch import load_file

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")


@pytest.mark.parametrize("name", ["cifar100", "fashion_mnist", "segmentation", "regression"])
def test_a_run_is_trained_further_with_its_head_and_resumes_without_its_source(name):
    table()
    class_folders(Path("photos"), each=5)
    mask_folders(Path("masks"), [stripes(0, 1)] * 5)
    data = {"segmentation": "masks", "regression": "t.csv"}.get(name, "photos")
    own = {"cifar100": "--model compact --image-size 8", "regression": "--target y --hidden 3"}.get(name, "")
    train(name, source := Path("source"), "--epochs 1 --data", data, own)
    train(name, RUN, flags := f"--epochs 2 --lr 0 --pretrained source --data {data}")
    before, after = (load_file(each / "model.safetensors") for each in (source, RUN))
    assert all(before[key].equal(after[key]) for key in before if key.endswith("weight"))
    stopped = rewind(RUN, Path("stopped"), results(RUN)["steps"] // 2)
    shutil.rmtree(source)
    assert train(name, stopped, flags)["resumed_from_step"] and weight_gap(stopped, RUN) == 0


def test_other_classes_get_a_new_head():
    train("fashion_mnist", Path("source"), "--epochs 1 --lr 1 --seed 1 --data", class_folders(Path("photos"), each=5))
    others = class_folders(Path("others"), ["x", "y"], each=9)
    train("fashion_mnist", RUN, "--epochs 1 --lr 0 --pretrained source --data", others)
    before, after = (load_file(Path(each, "model.safetensors")) for each in ("source", RUN))
    assert [torch.equal(before[f"{layer}.weight"], after[f"{layer}.weight"]) for layer in (1, 3, 5)] == [
        True,
        True,
        False,
    ]


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8-sig").splitlines()))


def test_probabilities_and_training_further_on_some_of_the_classes(capsys):
    class_folders(Path("photos"), ["a", "b", "c"], each=5)
    train("fashion_mnist", Path("first"), "--epochs 1 --data photos")
    class_folders(Path("later"), ["b", "c"], each=12)
    train("fashion_mnist", Path("further"), "--epochs 1 --lr 0 --pretrained first --data later")
    for run in "first", "further":
        predict(Path(run), Path("photos"), Path(f"{run}.csv"), "--probabilities")
    assert rows_of("first.csv") == rows_of("further.csv")
    script("score").main(parse("score", "first --data photos --output scores --probabilities"))
    for row in rows_of("first.csv") + rows_of("scores/samples.csv"):
        assert sum(float(row[f"p_{name}"]) for name in "abc") == pytest.approx(1, abs=1e-5)
        assert row[f"p_{row['prediction']}"] == row["confidence"]

    class_folders(Path("others"), ["c", "d"], each=12)
    train("fashion_mnist", Path("other"), "--epochs 1 --pretrained first --data others")
    assert "These classes go: a, b" in capsys.readouterr().err
