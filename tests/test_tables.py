import numpy as np
import pandas as pd
import pytest
from helpers import parse, refusal, train

from common.data import load_table, numbers

ROWS = [["size", "café", "price"]] + [
    [f"{n * 1.25:.2f}", ["née", "b c"][n % 2], f"{1000.5 + 7 * n}"] for n in range(20)
]


def text(rows=ROWS, delimiter=",", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


def load(tmp_path, content, flags=""):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_table(parse("regression", "--target Price --data", path, flags))


SAVED_AS = {
    "decimal commas": text(delimiter=";").replace(".", ","),
    "quoted decimal commas": text([[f'"{cell.replace(".", ",")}"' for cell in row] for row in ROWS]),
    "thousands": text([ROWS[0]] + [[a, b, f'"${float(c):,.2f}"'] for a, b, c in ROWS[1:]]),
    "european thousands": text(
        [ROWS[0]] + [[a.replace(".", ","), b, f"1.{c[1:].replace('.', ',')} €"] for a, b, c in ROWS[1:]], ";"
    ),
    "tabs": text(delimiter="\t"),
    "bom": text().encode("utf-8-sig"),
    "windows": text(end="\r\n").encode("cp1252"),
    "old mac line ends": text(end="\r"),
    "utf-16": text(delimiter="\t").encode("utf-16"),
    "utf-16 without a mark": text().encode("utf-16-le"),
    "title": "Price\nExported today, by me\n\n" + text(),
    "padded title": "Price,,\n,,\n" + text(),
    "separator line": "sep=;\n" + text(delimiter=";"),
    "empty rows": text(end="\n\n,,\n"),
    "header spacing and case": text([[" SIZE ", "Café ", " price"], *ROWS[1:]], ", "),
    "trailing delimiters": text(end=",\n"),
    "exported index": text([[str(n - 1) if n else "", *row] for n, row in enumerate(ROWS)]),
    "repeated header": text([*ROWS[:9], ROWS[0], *ROWS[9:]]),
    "id column": text([[*row, f"house-{n}" if n else "id"] for n, row in enumerate(ROWS)]),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_table_as_people_save_it_gives_the_clean_files_data(tmp_path, way):
    assert load(tmp_path, SAVED_AS[way]).digest == load(tmp_path, text()).digest


def test_parquet_gives_what_csv_gives(tmp_path):
    expected = load(tmp_path, text()).digest
    pd.read_csv(tmp_path / "table.csv").astype({"café": "category"}).to_parquet(tmp_path / "table.parquet")
    assert load_table(parse("regression", "--target price --data", tmp_path / "table.parquet")).digest == expected


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (
            text().replace("2.50", "big").replace("1070.5", "inf"),
            ["line 4, column size: 'big'", "line 12, column price: 'inf'"],
        ),
        (text() + "1.0,b c\n", ["line 22 has 2 cells"]),
        (text() + "1,5,b c,3\n", ["line 22 has 4 cells"]),
        (text().replace("price", "cost"), ["no column Price", "size, café, cost"]),
        (text().replace("café", "Size"), ["several columns", "size"]),
        ("name,a,price\nx,1,2\ny,2,3\nTotal,3,5\n", ["line 4", "totals"]),
        ("a;price\n1.234;5\n2.345;6\n", ["1.234", "--decimal"]),
        ('a,price\n"1,234",5\n"2,345",6\n', ["1,234", "--decimal"]),
        ("a,price\n", ["no rows"]),
        ("", ["empty"]),
        (b"PK\x03\x04", ["workbook"]),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, content, named):
    message = refusal(load, tmp_path, content)
    assert all(part in message for part in ["table.csv", *named]), message


def test_the_decimal_flag_settles_a_doubt(tmp_path):
    content = "a;price\n" + "1;1.234\n" * 5
    assert [load(tmp_path, content, f"--decimal {mark}").spec["target"]["mean"] for mark in ".,"] == pytest.approx(
        [1.234, 1234]
    )


def test_numbers_as_typed():
    cells = pd.Series(["−3", "1e3", ".5", "12%", "(4.5)", "1\xa0234.5", "-$2", "1,23", "0,123", "1.2.3", "1e999"])
    np.testing.assert_array_equal(numbers.parse(cells, "."), [-3, 1000, 0.5, 0.12, -4.5, 1234.5, -2, *[np.nan] * 4])


def test_scaling_and_categories_come_from_the_training_split_alone(tmp_path):
    (tmp_path / "train.csv").write_text("a,kind,zip,note,y\n1,u,10,7,10\n3,V,20,7,30\nNA,v ,10,7,20\n9,u,10,7,\n")
    (tmp_path / "val.csv").write_text("y,kind,a,zip,note\n1000,new,,20,7\n")
    data = load_table(parse("regression", "--target y --categorical zip --drop note --data", tmp_path))
    assert data.spec["target"] == {"name": "y", "mean": 20, "std": pytest.approx((200 / 3) ** 0.5)}
    # a, a is missing, u, v, 10, 20
    assert data.train.arrays["inputs"].tolist() == [[-1, 0, 1, 0, 1, 0], [1, 0, 0, 1, 0, 1], [0, 1, 0, 1, 1, 0]]
    assert data.evaluation[0].arrays["inputs"].tolist() == [[0, 1, 0, 0, 0, 1]]


def test_many_categories_do_not_become_many_features(tmp_path):
    content = text([["town", "price"]] + [[f"town {n % 900}", str(n)] for n in range(5000)])
    assert load(tmp_path, content).spec["features"] == 100


@pytest.mark.parametrize("model", ["mlp", "linear"])
def test_the_generated_target_is_learnable(tmp_path, model):
    assert train("regression", tmp_path, "--lr 0.03 --global-batch-size 256 --model", model)["test"]["r2"] > 0.9
