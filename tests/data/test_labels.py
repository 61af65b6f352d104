"""Labels from tables and from the files' names."""

from pathlib import Path

import pandas as pd
import pytest
from helpers import refusal
from loaded import colour_photos, photos
from made_data import class_folders, noise, save

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")


@pytest.mark.parametrize("form", ["index", "absolute", "prefixed", "letters"])
def test_tables_of_labels_as_people_save_them(form):
    files = [save(Path(f"photos/im{number}.png"), noise(number)) for number in range(9)]
    names = [{"absolute": file.resolve(), "prefixed": file}.get(form, file.name) for file in files]
    labels = ["a", "A", "x²"] if form == "letters" else ["cat", "dog", "x2"]
    pd.DataFrame({"file": names, "label": labels * 3}).to_csv("labels.csv", index=form == "index")
    assert photos("--labels labels.csv").spec["classes"] == sorted(labels)


def test_roboflows_one_hot_tables_need_no_flag():
    for split, first in ("train", 0), ("valid", 50):
        lines = ["filename, Blue, Dark red, Unlabeled"]
        for number in range(6):
            save(Path(f"photos/{split}/{number}.png"), noise(first + number))
            lines.append(", ".join([f"{number}.png", *(str(int(number % 3 == column)) for column in range(3))]))
        Path(f"photos/{split}/_classes.csv").write_text("\n".join(lines))
    data = colour_photos()
    assert data.spec["classes"] == ["Blue", "Dark red"]
    assert [each.arrays["targets"].tolist() for each in (data.train, *data.evaluation)] == [[0, 1, 0, 1]] * 2
    Path("photos/valid/_classes.csv").write_text("\n".join([f"{lines[0]},notes", *(f"{x}," for x in lines[1:])]))
    assert colour_photos().evaluation[0].arrays["targets"].tolist() == [0, 1, 0, 1]
    Path("photos/valid/_classes.csv").write_text("\n".join([f"{lines[0]},notes", *(f"{x},ok" for x in lines[1:])]))
    assert "remove the other columns" in refusal(photos)
    Path("photos/valid/_classes.csv").write_text("\n".join([*lines[:-1], "5.png, 1, 1, 0"]))
    assert "line 7: it marks several classes" in refusal(photos)


def test_a_number_names_a_padded_file():
    for number in range(1, 11):
        save(Path(f"photos/{number:03}.bmp"), noise(number))
    Path("labels.csv").write_text("id,class\n" + "".join(f"{number},{'ab'[number > 4]}\n" for number in range(1, 11)))
    assert colour_photos("--labels labels.csv").train.arrays["targets"].tolist() == [0] * 4 + [1] * 6


@pytest.mark.parametrize(("training", "other"), [("train", "test1"), ("IMAGES", "Validation_Images")])
def test_splits_never_become_classes_and_a_pattern_finds_the_class_in_the_name(training, other):
    for number in range(10):
        save(Path(f"photos/{training}/{['cat', 'dog'][number % 2]}.{number}.jpg"), noise(number))
        save(Path(f"photos/{other}/{number}.jpg"), noise(10 + number))
    assert "--label-pattern" in refusal(photos)
    data = photos(r"--label-pattern ^([a-z]+)\.")
    assert data.spec["classes"] == ["cat", "dog"] and data.summary["skipped"] == [other]
    assert "matches no image" in refusal(photos, "--label-pattern (owl)")


@pytest.mark.parametrize("classes", [["negative_test", "positive_test"], ["beaker", "flask", "test tube"]])
def test_a_class_may_have_a_splits_word(classes):
    class_folders(Path("photos"), classes)
    assert photos().spec["classes"] == classes


def test_rows_without_a_file_are_left_out_once_that_is_accepted():
    for number in range(10):
        save(Path(f"photos/{number}.png"), noise(number))
    Path("labels.csv").write_text("file,label\n" + "".join(f"{n}.png,{'ab'[n % 2]}\n" for n in range(12)))
    message = refusal(photos, "--labels labels.csv")
    assert "10.png (labels.csv, line 12)" in message and "--accept absent-files" in message
    assert sum(photos("--labels labels.csv --accept absent-files").summary["splits"].values()) == 10


def test_among_many_classes_a_ski_mask_is_one_label():
    class_folders(Path("photos"), ["ski", "mask", "ski mask", *(f"thing {n}" for n in range(30))], each=2)
    assert "ski mask" in photos().spec["classes"]
