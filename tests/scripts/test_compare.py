"""ddp-recipes compare."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from finished_runs import RUNS
from helpers import rewind, run, train
from loaded import QUICK, table
from made_data import mask_folders, stripes

from common.cli.compare import compare


def test_compare_shows_what_differs_without_torch(root, tmp_path):
    flags = RUNS["fashion_mnist"][1], "--epochs 5 --lr 0.00025 --data", root / "photos"
    other = train("fashion_mnist", tmp_path / "other", *flags)
    folders = root / "fashion_mnist", tmp_path / "other", rewind(tmp_path / "other", tmp_path / "stopped", 24)
    program = "import sys; sys.modules['torch'] = None; from common.cli import main; main()"
    output = run([sys.executable, "-c", program, "compare", *folders, tmp_path / "absent"], tmp_path / "log", status=1)
    header, first, second, third = (line.split() for line in output.splitlines()[:4])
    assert header[:2] == ["run", "lr"] and "seed" not in header and (first[1], second[1]) == ("0.1", "0.00025")
    assert second[header.index("test/loss")] == f"{other['test']['loss']:.4f}"
    assert "(unfinished)" in third and "absent" in output


def test_compare_gives_the_mean_over_seeds_and_passes_over_a_check_of_the_data(root, tmp_path, capsys):
    flags = "--max-steps 2 --limit-eval 9"
    losses = [train("regression", tmp_path / str(seed), flags, "--seed", seed)["test"]["loss"] for seed in range(3)]
    train("regression", tmp_path / "other", flags, "--lr 0.1")
    with pytest.raises(SystemExit, match="^0$"):
        train("regression", tmp_path / "check", "--check-data")
    capsys.readouterr()
    compare(sorted(tmp_path.iterdir()))
    means = capsys.readouterr().out.split("seed or fold:")[1]
    assert f"{np.mean(losses):.4f} ± {np.std(losses, ddof=1):.4f}" in means and len(means.strip().splitlines()) == 2


def test_compare_looks_into_a_folder_of_runs_and_gives_each_task_a_table(root, tmp_path, capsys):
    for name in "fashion_mnist", "regression":
        shutil.copytree(root / name, tmp_path / name)
    compare([tmp_path])
    images, rows = capsys.readouterr().out.split("\n\n")
    assert str(tmp_path / "fashion_mnist") in images and "accuracy" in images and "rmse" not in images
    assert str(tmp_path / "regression") in rows and "rmse" in rows


def test_compare_joins_folds_that_have_adapted_an_option_each(tmp_path, capsys):
    noise = np.random.default_rng(0).normal(size=(40, 2))
    np.savetxt(tmp_path / "t.csv", noise @ [[1, 1], [0, 1]], delimiter=",", header="x,y", comments="")
    flags = "--recipe table --epochs 1 --target y --data", tmp_path / "t.csv"
    outcomes = [train("regression", tmp_path / str(fold), *flags, f"--fold {fold}/2") for fold in (1, 2)]
    assert outcomes[0]["options"]["gate_penalty"] != outcomes[1]["options"]["gate_penalty"]
    capsys.readouterr()
    compare([tmp_path / "1", tmp_path / "2"])
    assert "±" in capsys.readouterr().out


@pytest.mark.usefixtures("in_tmp_path_without_reports")
def test_compare_gives_the_folds_mean(capsys):
    table()
    scores = [
        train("regression", Path(f"fold{n}"), QUICK, f"--epochs 1 --fold {n}/2")["validation"]["mae"] for n in (1, 2)
    ]
    compare([Path("fold1"), Path("fold2")])
    assert f"{np.mean(scores):.4f} ± {np.std(scores, ddof=1):.4f}" in capsys.readouterr().out


@pytest.mark.usefixtures("in_tmp_path_without_reports")
def test_a_flag_of_0_differs_from_none(capsys):
    mask_folders(Path("masks"), [stripes(0, 1, 2)] * 5)
    train("segmentation", Path("all"), "--data masks --epochs 1")
    train("segmentation", Path("some"), "--data masks --epochs 1 --seed 1 --ignore-index 0")
    capsys.readouterr()
    compare([Path("all"), Path("some")])
    said = capsys.readouterr().out
    assert "ignore_index" in said and "±" not in said
