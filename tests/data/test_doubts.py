"""Doubtful data stops a run or a prediction, until it is accepted."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import parse, predict, refusal, train
from loaded import QUICK, RUN, X, masks, photos, table
from made_data import class_folders, mask_folders, stripes

from common.data import load_segmentation

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")


@pytest.mark.parametrize(
    ("name", "y"), [("sentinels", np.where(X > 1.5, -999, X)), ("wild-target", np.where(X[17] == X, 8765, X))]
)
def test_a_doubtful_target_stops_the_run_until_it_is_accepted(name, y):
    assert f"--accept {name}" in refusal(lambda: table(y=y))
    assert len(table(f"--accept {name}", y=y).train) > 300


def with_a_stray_pixel():
    (mask := stripes(0, 1))[0, 0] = 7
    return [mask, *[stripes(0, 1)] * 4]


@pytest.mark.parametrize(
    ("name", "masks"),
    [
        ("stray-ids", with_a_stray_pixel()),
        ("instances", [stripes(*range(count)) for count in (3, 4, 5, 6)]),
        ("ignored-pixels", [stripes(0, 1, 255)] * 4),
    ],
)
def test_doubtful_masks_stop_the_run_until_they_are_accepted(name, masks):
    mask_folders(Path("masks"), masks)
    assert f"--accept {name}" in refusal(load_segmentation, parse("segmentation", "--data masks"))
    assert load_segmentation(parse("segmentation", "--data masks --accept", name)).spec["classes"]


@pytest.mark.parametrize("change", [{"x": ""}, {"x": 1000 + X}, {"sex": "M"}])
def test_prediction_stops_where_most_of_a_column_is_unlike_training(change):
    table(sex=["male", "female"] * 200)
    train("regression", RUN, QUICK)
    pd.read_csv("t.csv").assign(**change).to_csv("new.csv", index=False)
    assert f"column {next(iter(change))} is" in refusal(predict, RUN, Path("new.csv"), Path("out.csv"))
    assert not Path("out.csv").exists()
    predict(RUN, Path("new.csv"), Path("out.csv"), "--accept drift")


def test_class_names_that_differ_in_case_are_doubted_and_reach_no_terminal_raw(capsys):
    class_folders(Path("photos"), ["cat", "Cat", "\x1b[2Jdog"])
    assert "--accept label-case" in refusal(photos) and "\x1b" not in capsys.readouterr().out


def test_accepted_stray_ids_are_ignored():
    (stray := stripes(0, 1))[0, 0] = 7
    mask_folders(Path("masks"), [stray, *[stripes(0, 1)] * 4])
    data = masks("--accept stray-ids")
    assert data.spec["mask_ids"] == [0, 1] and data.train.arrays["targets"][0, 0, 0] == -1


@pytest.mark.parametrize("count", [1, 2])
def test_a_sentinel_is_doubted_however_rare(count):
    assert "--missing 'x=-9999'" in refusal(lambda: table(x=[*[-9999] * count, *X[count:]]))


def test_one_stop_names_a_code_in_all_its_columns():
    coded = np.where(X > 1.5, -200, np.abs(X))
    columns = {"a": coded, "b": coded[::-1], "wide": np.where(X > 1.5, -200, 500 * np.abs(X))}
    assert "pass --missing -200\n" in refusal(lambda: table(**columns))
    assert table("--missing -200", **columns).spec["features"] == 7
    columns["change"] = -100 * (np.arange(400) % 5)  # there it is a value
    assert "--missing 'a=-200' 'b=-200' 'wide=-200'\n" in refusal(lambda: table(**columns))
