"""Dates as people spell them."""

import numpy as np
import pandas as pd
import pytest
from helpers import refusal
from loaded import X, table

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")
DAYS = pd.date_range("2019-01-01", periods=400)
MONTHS = pd.date_range("1950-01-01", periods=400, freq="MS")
SHUFFLE = np.argsort(X)
LATEST = list(range(320, 400))


def with_endings(days):
    endings = {1: "st", 2: "nd", 3: "rd", 21: "st", 22: "nd", 23: "rd", 31: "st"}
    return [f"{day:%B} {day.day}{endings.get(day.day, 'th')}, {day.year}" for day in days]


SPELT = {
    "compact": DAYS.strftime("%Y%m%d"),
    "compact with a zero fraction": DAYS.strftime("%Y%m%d.0"),
    "midnight": DAYS.strftime("%m/%d/%Y 12:00:00 AM"),
    "ordinals": with_endings(DAYS),
}


@pytest.mark.parametrize("way", SPELT)
def test_each_spelling_gives_the_same_features_and_hold_out(way):
    expected = table(wann=DAYS).train.arrays["inputs"].copy()
    data = table(wann=SPELT[way])
    assert np.array_equal(data.train.arrays["inputs"], expected) and sorted(data.evaluation[0].rows) == LATEST


def test_amounts_of_eight_digits_and_versions_are_no_dates():
    data = table(people=20_000_000 + 1237 * SHUFFLE, version=[f"{n % 4}.{n % 7}.{n % 21}" for n in SHUFFLE])
    assert [each.split()[0] for each in data.summary["treatments"].values()] == ["numeric", "numeric", "categorical"]


@pytest.mark.parametrize("flags", ["", "--date-format month=%b-%y"])
def test_two_digit_years_around_1969_stop_the_run(flags):
    assert "both sides of 1969" in refusal(lambda: table(flags, month=MONTHS.strftime("%b-%y")))


def test_two_spellings_in_one_column_stop_the_run():
    mixed = [day.strftime("%m-%d-%Y" if day.day <= 12 else "%m/%d/%Y") for day in DAYS[SHUFFLE]]
    assert "several spellings" in refusal(lambda: table(hired=mixed))


def test_a_format_settles_which_comes_first():
    days = pd.DatetimeIndex([f"20{10 + n % 9}-{1 + n % 12}-{1 + n % 11}" for n in SHUFFLE])
    expected = table(sold=days).train.arrays["inputs"].copy()
    assert "--date-format 'sold=%d/%m/%Y'" in refusal(lambda: table(sold=days.strftime("%d/%m/%Y")))
    data = table("--date-format Sold=%d/%m/%Y", sold=days.strftime("%d/%m/%Y"))
    assert np.array_equal(data.train.arrays["inputs"], expected)
    assert "no column slod" in refusal(lambda: table("--date-format slod=%d/%m/%Y", sold=days))


@pytest.mark.parametrize("texts", [["soon", *DAYS.astype(str)[1:]], MONTHS.strftime("%b-%y")])
def test_a_dropped_column_stops_nothing_and_still_orders_the_rows(texts):
    assert sorted(table("--drop until", until=texts).evaluation[0].rows) == LATEST


@pytest.mark.parametrize(
    ("name", "is_time"), [("candidate_votes", False), ("OrderDate", True), ("saledate", True), ("candidate", False)]
)
def test_a_time_is_named_by_a_whole_word_or_by_its_ending(name, is_time):
    assert ("order" in table(**{name: 40_000 + np.arange(400)}).spec) == is_time
