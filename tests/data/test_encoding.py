"""A table's features: columns of many categories, wild inputs, and a forecast's time."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import parse, predict, refusal, results, rewind, train, weight_gap
from loaded import QUICK, RUN, X, score, table

from common.data import load_table, on_line

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")
RNG = np.random.default_rng(0)
TOWNS = RNG.integers(150, size=3000)
LEVELS = RNG.normal(size=150)
NOISE = RNG.normal(size=3000)
DAYS = pd.date_range("2020-01-01", periods=400)


def towns(y, flags="", times=1):
    frame = pd.DataFrame({"town": [f"town{n}" for n in TOWNS], "x": NOISE[::-1], "y": y})
    pd.concat([frame] * times).to_csv("t.csv", index=False)
    return load_table(parse("regression", "--data t.csv --target y", flags))


def test_no_category_is_lost_and_only_a_new_one_is_called_unseen(capsys):
    data = towns(LEVELS[TOWNS] + 0.1 * NOISE)
    assert data.spec["features"] == 2 and data.baseline["linear"]["r2"] > 0.97
    train("regression", RUN, QUICK, "--epochs 1")
    predict(RUN, Path("t.csv"), Path("out.csv"))
    assert "unseen" not in capsys.readouterr().err
    Path("new.csv").write_text("town,x\natlantis,0\n")
    predict(RUN, Path("new.csv"), Path("out.csv"))
    assert "unseen category (atlantis)" in capsys.readouterr().err


@pytest.mark.parametrize("times", [1, 2])
def test_no_rows_own_target_reaches_its_feature_even_through_a_copy(times):
    before = towns(NOISE, times=times)
    row = before.train.rows[0]
    changed = NOISE.copy()
    changed[row % 3000] += 2
    after = towns(changed, times=times)
    first, second = (each.train.arrays["inputs"][:, 0] * each.spec["target"]["std"] for each in (before, after))
    is_neighbour = np.tile(TOWNS[row % 3000] == TOWNS, times)
    assert second[row] == pytest.approx(first[row], abs=1e-6) and np.abs(second - first)[is_neighbour].max() > 0.03


def test_no_held_out_target_reaches_any_feature():
    before = towns(NOISE)
    changed = NOISE.copy()
    changed[before.evaluation[0].rows] *= -1
    assert np.array_equal(towns(changed).train.arrays["inputs"], before.train.arrays["inputs"])


def test_a_run_with_effects_resumes_and_knows_its_training_rows():
    towns(LEVELS[TOWNS] + NOISE)
    flags = QUICK, "--epochs 2 --checkpoint-period 1"
    outcome = train("regression", RUN, *flags)
    stopped = rewind(RUN, Path("stopped"), outcome["steps"] // 2)
    assert train("regression", stopped, *flags)["resumed_from_step"] and weight_gap(stopped, RUN) == 0
    assert score("t.csv") == results(RUN)["validation"]
    pd.read_csv("t.csv", dtype=str)[::-1].to_csv("turned.csv", index=False)
    assert score("turned.csv")["samples"] == 600


def test_a_wild_input_becomes_the_mean_and_is_named(capsys):
    bonus = np.abs(X[::-1])
    bonus[-5:] = 500
    data = table(day=DAYS, bonus=bonus)
    assert not data.train.arrays["inputs"][-5:, -1].any() and data.train.arrays["inputs"][-6, -1]
    train("regression", RUN, QUICK, "--epochs 1")
    predict(RUN, Path("t.csv"), Path("out.csv"))
    assert "read as its mean" in capsys.readouterr().err


def test_what_grows_with_the_time_may_go_on_growing():
    users = np.arange(400.0) + np.maximum(0, np.arange(400) - 390) * 1000
    data = table(day=DAYS, users=users)
    assert (np.diff(data.train.arrays["inputs"][:, -1]) > 0).all()


def test_the_networks_time_stops_and_the_lines_goes_on():
    data = table(day=DAYS)
    network = torch.nn.Linear(data.spec["features"], 1)
    model = on_line(network, data.spec)
    rows = torch.tensor(data.train.arrays["inputs"][[0, 100, 330, 399]])
    rows[:, [0, 2, 3, 4]] = 0
    early, later, held, last = model(rows)[:, 0].tolist()
    assert early != later and held == last
    model.weights.fill_(1)
    assert model(rows)[3] > model(rows)[2]


def test_a_model_needs_one_column_of_each_of_its_names():
    table()
    train("regression", RUN, QUICK, "--epochs 1")
    Path("new.csv").write_text("x,x\n1,2\n")
    assert "several columns called" in refusal(predict, RUN, Path("new.csv"), Path("out.csv"))
