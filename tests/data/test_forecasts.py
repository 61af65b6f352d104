"""A table's hold-out follows its order, and its model, baseline and doubts suit later rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import parse, predict, refusal, script, train, words
from sklearn.linear_model import Ridge

from common.data import linear, load_table

RUN = Path("run")
NOISE = np.random.default_rng(0).normal(size=240)
MONTHS = pd.date_range("2001-01-01", periods=240, freq="MS")
HALF = MONTHS[:120].append(MONTHS[:120])


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path="t.csv", **columns):
    pd.DataFrame({"x": NOISE, "y": NOISE[::-1]} | columns).to_csv(path, index=False)


def table(flags="", **columns):
    write(**columns)
    return load_table(parse("regression", "--recipe table --target y --data t.csv", flags))


def fit(flags=""):
    return train("regression", RUN, "--recipe table --target y --data t.csv --score-period 1000", flags)


def score(flags):
    script("score").main(script("score").parse_args(words("run --output scores --overwrite", flags)))


FORMS = ["%b %d %Y", "%B-%Y", "%b-%y", "%d-%b-%y", "%m/%d/%y", "%d/%m/%Y", "%m/%d/%Y 1:05 PM", "%Y/%m/%d", "%Y-%m"]
ORDERED = {form: {"when": MONTHS.strftime(form)} for form in FORMS} | {
    "a gap": {"when": ["", *MONTHS.astype(str)[1:]]},
    "years": {"month": MONTHS.month, "year": MONTHS.year},
    "numbered days": {"day": np.arange(1, 241)},
    "serial numbers": {"Date": 40_000 + np.arange(240)},
}


@pytest.mark.parametrize("way", ORDERED)
def test_the_latest_rows_are_held_out_and_their_time_is_a_feature(way):
    data = table(**ORDERED[way])
    assert sorted(data.evaluation[0].rows) == list(range(192, 240))
    assert data.summary["treatments"][data.spec["order"]].startswith(("dates", "numeric"))


def test_a_few_shops_are_held_out_by_time_and_many_are_asked_about():
    data = table(shop=np.repeat(["a", "b"], 120), date=HALF)
    assert sorted(data.evaluation[0].rows) == [*range(96, 120), *range(216, 240)]
    message = refusal(lambda: table(shop=np.repeat(list("abcdefghij"), 24), day=np.tile(range(24), 10)))
    assert "--group-by 'shop'" in message and "--order-by 'day'" in message


def test_shuffled_dates_and_days_of_the_month_order_nothing():
    days = pd.date_range("2001-01-01", periods=240)
    data = table(born=days[np.argsort(NOISE)], month=days.month, day=days.day)
    assert "order" not in data.spec and "at random" in data.summary["origins"]["validation"]


def test_what_only_looks_doubtful_is_read_as_it_is():
    order = np.argsort(NOISE)
    data = table(
        capped=np.where(order < 40, 65, order % 40),
        code=[f"{2000 + n % 14}{'PASS' if n % 14 < 4 else 'FAIL'}" for n in order],
        paid=3 * order,
        CustomerID=1000 + order,
        y=[f"${1 + n / 100}M" if n else "$1000K" for n in order],
    )
    assert data.summary["columns"] == ["x", "capped", "code", "paid"]
    assert data.spec["target"]["mean"] == pytest.approx(2.2e6, rel=0.05)


def test_equal_rows_of_different_subjects_are_no_repeats():
    data = table("--group-by chick", chick=np.arange(240) // 12, x=np.arange(240) % 12, y=np.arange(240) % 12 * 2)
    assert data.summary["warnings"] == []


def test_a_gap_can_be_named_for_one_column():
    columns = {"age": np.where(NOISE > 1, -1, 50 + np.arange(240) % 30), "change": np.arange(240) * 7 % 3 - 1}
    assert "--missing 'age=-1'" in refusal(lambda: table(**columns))
    assert [each["has_missing"] for each in table("--missing age=-1", **columns).spec["columns"]] == [0, 1, 0]


@pytest.mark.parametrize("features", [3, 300])
def test_the_line_is_ridge_regressions(features, monkeypatch):
    monkeypatch.setattr(linear, "VALUES_AT_ONCE", 100)
    data = table(**{f"c{n}": np.roll(NOISE, n + 1) for n in range(features)})
    fitted, scored = (
        [each.arrays[key][each.rows].astype(float) for key in ("inputs", "targets")]
        for each in (data.train, data.evaluation[0])
    )
    assert data.baseline["linear"]["r2"] == pytest.approx(Ridge().fit(*fitted).score(*scored), abs=1e-4)


def test_a_forecasts_penalty_changes_only_for_a_clear_gain():
    def penalty(**columns):
        return linear.best_penalty(table(year=MONTHS.year, **columns).train)

    assert penalty(y=MONTHS.year + 3 * NOISE[::-1]) == 1
    assert penalty(twin=NOISE + 0.02 * NOISE[::-1]) < 1  # the target is the small difference of two columns


def test_a_forecast_follows_its_driver_and_later_rows_are_predicted(capsys):
    driver = 100 - np.minimum(np.arange(240), 140) + 0.6 * np.maximum(np.arange(240) - 180, 0)
    write(year=MONTHS.year, driver=driver, town=["north", "south"] * 120, y=2 * driver + NOISE[::-1])
    outcome = fit()
    assert outcome["validation"]["r2"] > 0.95 and outcome["linear_baseline"]["r2"] > 0.95 and outcome["steps"] == 240
    said = capsys.readouterr().out
    assert "linear baseline" in said and "--val-fraction 0" in said
    Path("next.csv").write_text("year,driver,town,x\n2040,-200,N,\n")
    predict(RUN, Path("next.csv"), Path("out.csv"))
    (line,) = capsys.readouterr().err.splitlines()
    assert "town is of an unseen category (n) in 1" in line and "x is empty" in line and "year" not in line


def test_a_log_scales_predictions_add_up_and_nothing_need_be_held_out():
    write(y=np.exp(NOISE + NOISE[::-1]))
    assert "validation" not in fit("--val-fraction 0 --epochs 20")
    predict(RUN, Path("t.csv"), Path("out.csv"))
    predicted = pd.read_csv("out.csv")
    assert predicted.prediction.sum() == pytest.approx(predicted.y.sum(), rel=1e-5)
    assert "--split train" in refusal(score, "--data t.csv")
    assert "log" not in table("--recipe small-table", y=predicted.y).spec["target"]


def test_no_score_is_of_rows_that_were_trained_on():
    Path("both").mkdir()
    write("both/train.csv")
    pd.read_csv("both/train.csv", dtype=str)[:150].to_csv("both/test.csv", index=False)
    assert load_table(parse("regression", "--target y --data both")).summary["splits"] == {"train": 90, "test": 150}

    write()
    fit("--epochs 1")
    (RUN / "trained_on.json").unlink()
    assert "--accept overlap" in refusal(score, "--data both")
    score("--data both --accept overlap")


def test_shops_with_one_calendar_are_a_forecast_and_a_category():
    data = table(shop=np.repeat(range(12), 20), date=np.tile(MONTHS[:20], 12))
    assert sorted(data.evaluation[0].rows % 20) == sorted([16, 17, 18, 19] * 12)
    assert data.summary["treatments"]["shop"].startswith("categorical")
    visits = MONTHS[np.argsort(NOISE)].values.reshape(12, 20)
    assert "--group-by 'patient'" in refusal(
        lambda: table(patient=np.repeat(range(12), 20), date=np.sort(visits).ravel())
    )


@pytest.mark.parametrize("name", ["product_id", "sku"])
def test_an_id_that_repeats_is_asked_about(name):
    products = np.argsort(NOISE) % 180
    codes = [f"p{n}" for n in products]
    assert f"--group-by '{name}'" in refusal(lambda: table(**{name: codes}, y=NOISE[products]))
    assert table(title=codes).summary["skipped"] == ["title"]  # its repeats have other targets
    assert table(**{name: codes}, x=NOISE[products], y=NOISE[products]).spec["features"] == 1  # whole rows repeat
