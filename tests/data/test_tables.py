import numpy as np
import pandas as pd
import pytest
from helpers import parse, predict, refusal, train

from common.data import load_table
from common.data.tables import numbers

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
    "windows": text(end="\r\n"),
    "old mac line ends": text(end="\r"),
    "utf-16": text(delimiter="\t").encode("utf-16"),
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
        (text().replace("café", "Price"), ["several columns", "price"]),
        ("name,a,price\nx,1,2\ny,2,3\nTotal,3,5\n", ["line 4", "totals"]),
        ("a;price\n1.234;5\n2.345;6\n", ["1.234", "--decimal"]),
        ('a,price\n"1,234",5\n"2,345",6\n', ["1,234", "--decimal"]),
        ("a,price\n", ["no rows"]),
        ("", ["empty"]),
        (b"PK\x03\x04\x14\x00", ["workbook"]),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, content, named):
    message = refusal(load, tmp_path, content)
    assert all(part in message for part in ["table.csv", *named]), message


def test_the_decimal_flag_settles_a_doubt(tmp_path):
    content = "a;price\n" + "".join(f"{n};1.234\n" for n in range(5))
    assert [load(tmp_path, content, f"--decimal {mark}").spec["target"]["mean"] for mark in ".,"] == pytest.approx(
        [1.234, 1234]
    )


def test_numbers_as_typed():
    cells = pd.Series(["−3", "1e3", ".5", "12%", "(4.5)", "1\xa0234.5", "-$2", "1,23", "0,123", "1.2.3", "1e999"])
    np.testing.assert_array_equal(numbers.parse(cells, "."), [-3, 1000, 0.5, 0.12, -4.5, 1234.5, -2, *[np.nan] * 4])


def test_scaling_and_categories_come_from_the_training_split_alone(tmp_path):
    (tmp_path / "train.csv").write_text("a,kind,zip,note,y\n1,u,10,7,10\n3,V,20,7,30\nNA,v ,10,7,20\n9,u,10,7,\n")
    (tmp_path / "val.csv").write_text("y,kind,a,zip,note\n1000,new,,20,7\n")
    data = load_table(parse("regression", "--target y --categorical zip --drop note --accept drift --data", tmp_path))
    assert data.spec["target"] == {"name": "y", "mean": 20, "std": pytest.approx((200 / 3) ** 0.5)}
    # a, a is missing, u, v, 10, 20
    assert data.train.arrays["inputs"].tolist() == [[-1, 0, 1, 0, 1, 0], [1, 0, 0, 1, 0, 1], [0, 1, 0, 1, 1, 0]]
    assert data.evaluation[0].arrays["inputs"].tolist() == [[0, 1, 0, 0, 0, 1]]


@pytest.mark.parametrize("model", ["mlp", "linear"])
def test_the_generated_target_is_learnable(tmp_path, model):
    assert train("regression", tmp_path, "--lr 0.03 --global-batch-size 256 --model", model)["test"]["r2"] > 0.9


def folder(tmp_path, flags="", **files):
    for name, rows in files.items():
        (tmp_path / f"{name}.csv").write_text(text([list(map(str, row)) for row in rows]))
    return load_table(parse("regression", "--target price --data", tmp_path, flags))


def test_files_that_are_left_out_are_named(tmp_path):
    data = folder(
        tmp_path, train=ROWS[::3], dev=[ROWS[0], *ROWS[1:14:3]], test=[row[:2] for row in ROWS], more_rows=ROWS
    )
    assert data.summary["splits"] == {"train": 6, "validation": 5}
    assert sorted(data.summary["skipped"]) == ["more_rows.csv", "test.csv"]


def test_different_tables_are_not_joined(tmp_path):
    message = refusal(lambda: folder(tmp_path, day=ROWS, hour=[["hour", *ROWS[0]], *([1, *row] for row in ROWS[1:])]))
    assert "day.csv" in message and "hour.csv" in message


def test_a_table_without_a_header_is_refused(tmp_path):
    (path := tmp_path / "table.csv").write_text("".join(f"{5 - n // 4},0.{n}1,{n}.5\n" for n in range(20)))
    assert "no header" in refusal(load_table, parse("regression", "--target 2 --data", path))


def test_codes_match_with_or_without_a_zero_fraction_and_unseen_ones_stop_the_run(tmp_path):
    def rows(spelling):
        return [
            ["zone", "fixed", "price"],
            *([spelling.format(n % 3), len(spelling), n + len(spelling) / 8] for n in range(12)),
        ]

    data = folder(tmp_path, "--categorical zone", train=rows("{}"), val=rows("{}.0"))
    assert (data.evaluation[0].arrays["inputs"] == np.eye(3)[np.arange(12) % 3]).all()  # without the constant column
    assert "100% of the column zone" in refusal(lambda: folder(tmp_path, "--categorical zone", test=rows("z{}")))


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y %H:%M"])
def test_dates_are_numbers(tmp_path, form):
    days = pd.date_range("2020-01-01", periods=40).strftime(form)
    data = load(tmp_path, text([["day", "price"], *([day, str(n)] for n, day in enumerate(days))]), "--recipe table")
    np.testing.assert_allclose(data.train.arrays["inputs"][:, 0], data.train.arrays["targets"], atol=1e-6)


def test_dates_that_could_be_read_two_ways_are_refused(tmp_path):
    rows = [["day", "price"], *([f"01/{n:02}/2020", str(n)] for n in range(1, 13))]
    assert "day or the month" in refusal(load, tmp_path, text(rows), "--dates")


def test_a_repeated_code_in_the_target_is_named_and_can_be_left_out(tmp_path):
    content = text([*ROWS, *([str(n), "née", "-200"] for n in range(5))])
    assert "20% of the column price is -200" in refusal(load, tmp_path, content)
    assert sum(load(tmp_path, content, "--accept sentinels").summary["splits"].values()) == 25
    assert load(tmp_path, content, "--missing -200").digest == load(tmp_path, text()).digest


def test_spaces_separate_too(tmp_path):
    rows = [[size, price] for size, _, price in ROWS]
    assert load(tmp_path, text(rows, "   ")).digest == load(tmp_path, text(rows)).digest


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16-le"])
def test_another_encoding_is_asked_for(tmp_path, encoding):
    content = text([["площадь", "город", "price"], *([str(n), ["Москва", "Казань"][n % 2], str(n)] for n in range(30))])
    assert "--encoding" in refusal(load, tmp_path, content.encode(encoding))
    assert load(tmp_path, content.encode(encoding), f"--encoding {encoding}").digest == load(tmp_path, content).digest


def test_a_message_about_a_wide_table_fits_a_screen(tmp_path):
    rows = [[f"gene{n}" for n in range(3000)], *(["1"] * 3000 for _ in range(3))]
    assert len(refusal(load, tmp_path, text(rows))) < 1000


def test_in_a_column_of_text_na_and_none_are_values_and_in_numbers_gaps(tmp_path):
    regions = ["NA", "EU", "None", ""]
    rows = [[str(n) if n % 5 else "NA", regions[n % 4], str(n * n)] for n in range(40)]
    size, region = load(tmp_path, text([["size", "region", "price"], *rows])).spec["columns"]
    assert size["has_missing"] and region["categories"] == ["eu", "na", "none"]
    _, region = load(tmp_path, text([["size", "region", "price"], *rows]), "--missing None").spec["columns"]
    assert region["categories"] == ["eu", "na"]


def test_a_stored_run_keeps_its_reading_of_na(tmp_path):
    (tmp_path / "t.csv").write_text(
        text([["region", "price"], *([["NA", "EU", "AS"][n % 3], str(n)] for n in range(30))])
    )
    args = parse("regression", "--target price --data", tmp_path / "t.csv")
    args.reader_version = 1
    assert load_table(args).spec["columns"][0]["categories"] == ["as", "eu"]


def test_a_workbook_gives_what_its_text_gives(tmp_path):
    frame = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=30), "region": ["NA", "EU", None] * 10})
    frame = frame.assign(size=[1.125, None, 3] * 10, price=np.arange(30) / 8)
    frame.to_excel(tmp_path / "table.xlsx", index=False, startrow=2)
    data = load_table(parse("regression", "--target price --data", tmp_path / "table.xlsx"))
    expected = load(tmp_path, frame.to_csv(index=False))
    assert data.digest == expected.digest
    assert load_table(parse("regression", "--target price --data", tmp_path)).summary["skipped"] == ["table.xlsx"]
    (tmp_path / "table.xlsx").write_bytes(b"PK\x03\x04")
    assert "table.xlsx" in refusal(load_table, parse("regression", "--target price --data", tmp_path / "table.xlsx"))


def test_rows_may_lack_their_last_empty_cells(tmp_path, capsys):
    notes = ["note", *["new", "", ""] * 7]
    whole = text([[*row, note] for row, note in zip(ROWS, notes)])
    assert load(tmp_path, whole.replace(",\n", "\n")).digest == load(tmp_path, whole).digest
    assert capsys.readouterr().err.count("13 rows lack their last cells") == 1


@pytest.mark.parametrize("damaged", [[3], [3, 9]])
def test_a_short_row_is_refused_where_the_others_write_their_empty_last_cells(tmp_path, damaged):
    rows = [[*ROWS[0], "note"], *([*row, ""] for row in ROWS[1:])]
    for row in damaged:
        del rows[row][1]
    assert "line 4 has 3 cells" in refusal(load, tmp_path, text(rows))


def test_a_flag_covers_every_column_of_the_name_that_it_gives(tmp_path):
    content = text(
        [["size", "kind", "Kind", "price"], *(list(map(str, [n / 8, n % 3, n % 4, 2 * n])) for n in range(20))]
    )
    assert load(tmp_path, content, "--drop kind").summary["columns"] == ["size"]
    columns = load(tmp_path, content, "--categorical kind").spec["columns"]
    assert ["categories" in column for column in columns] == [False, True, True]


def test_two_features_of_one_name_are_both_read_and_predicted_from(tmp_path, capsys):
    assert load(tmp_path, text().replace("café", "Size")).summary["columns"] == ["size", "size (2)"]
    assert "several columns called size" in capsys.readouterr().err
    train("regression", tmp_path / "run", "--epochs 1 --target price --data", tmp_path / "table.csv")
    predict(tmp_path / "run", tmp_path / "table.csv", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().startswith("size,Size,price,prediction\n")


def test_predictions_stand_beside_the_cells_as_they_were(tmp_path):
    rows = [["share", "budget", "price"], *([f"{n - 5}%", f"${n}.2M", str(n)] for n in range(30))]
    load(tmp_path, text(rows))
    train("regression", tmp_path / "run", "--epochs 1 --target price --data", tmp_path / "table.csv")
    predict(tmp_path / "run", tmp_path / "table.csv", tmp_path / "out.csv")
    assert [line.split(",")[:3] for line in (tmp_path / "out.csv").read_text().splitlines()] == rows


def test_joined_files_keep_their_own_names_lines_and_decimal_marks(tmp_path):
    expected = load(tmp_path, text()).train.arrays["inputs"].copy()
    (tmp_path / "table.csv").unlink()
    (tmp_path / "a.csv").write_text(text(ROWS[:8]))
    (tmp_path / "b.csv").write_text(text([ROWS[0], *ROWS[8:14]]))
    (tmp_path / "c.csv").write_text(text([ROWS[0], *ROWS[14:]], ";").replace(".", ","))
    data = folder(tmp_path)
    assert np.array_equal(data.train.arrays["inputs"], expected)
    assert sorted(data.train.names() + data.evaluation[0].names()) == sorted([*range(7), *range(6), *range(7)])
    (tmp_path / "b.csv").write_text(text([ROWS[0], *ROWS[8:14]]).replace("10.00", "ten"))
    assert "b.csv, line 3, column size: 'ten'" in refusal(folder, tmp_path)
