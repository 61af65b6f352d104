"""A table's run says which columns matter, and when its score is not what it seems."""

import numpy as np
import pytest
from helpers import launch_command, results, run, script_file, train, words
from loaded import QUICK, RUN, X, table

from common.data import explaining

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")
RNG = np.random.default_rng(1)
A, B, NOISE = RNG.normal(size=(3, 400)).round(3)


def test_importance_is_the_fall_in_r2(capsys):
    kind = np.where(A > 0, "up", "down")
    table(kind=kind, token_count=B, y=2 * X + np.sign(A) + 0.3 * NOISE)
    falls = train("regression", RUN, QUICK)["importance"]
    # Shuffling a term adds twice its variance to the squared error.
    assert falls == pytest.approx({"x": 2 * 4 / 5.09, "kind": 2 / 5.09, "token_count": 0}, abs=0.2)
    assert list(falls) == ["x", "kind", "token_count"]
    said = capsys.readouterr().out
    assert "is shuffled: x 1." in said and "gives the target" not in said and "has lost" not in said


@pytest.mark.slow
def test_importance_is_the_same_on_two_processes(tmp_path):
    table(a=A, b=B, y=2 * X + A + NOISE)
    alone = train("regression", RUN, QUICK)
    run(launch_command(2, script_file("regression"), *words(QUICK, "--output-dir two")), tmp_path / "log")
    together = results(tmp_path / "two")
    assert together["world_size"] == 2 and together["importance"] == pytest.approx(alone["importance"], abs=2e-4)


def test_of_too_many_columns_the_weightiest_are_measured(monkeypatch):
    monkeypatch.setattr(explaining, "FREE_VALUES", 0)
    table(**{f"c{n}": np.roll(A, n) for n in range(30)}, y=3 * np.roll(A, 29) + NOISE)
    falls = train("regression", RUN, QUICK)["importance"]
    assert len(falls) == 31 and next(iter(falls)) == "c29" and None in falls.values()


@pytest.mark.parametrize(
    ("columns", "flags", "named"),
    [
        ({"taxed": 1.19 * NOISE, "y": NOISE}, "", ["taxed"]),
        ({"a": A, "near": X + A + B + 0.2 * NOISE, "b": B, "y": X + A + B}, "", ["x", "a", "b"]),
        ({"logged": 2 * A, "y": np.exp(2 * A)}, "--log-scale", ["logged"]),
    ],
)
def test_columns_that_give_the_target_away_are_named(columns, flags, named, capsys):
    table(**columns)
    assert train("regression", RUN, QUICK, "--epochs 1", flags)["giving_away"] == named
    assert f"A line on {', '.join(named)} already gives the target" in capsys.readouterr().out


def test_a_model_that_has_lost_to_a_baseline_says_so(capsys):
    table(y=X + NOISE)
    train("regression", RUN, QUICK, "--epochs 1 --lr 0")
    assert "The model has lost to the linear baseline" in capsys.readouterr().out
