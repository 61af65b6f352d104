"""What is held out, so that nothing of it is seen in training."""

import io
import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import refusal
from loaded import X, colour_photos, masks, photos, table
from made_data import class_folders, noise, save, stripes
from PIL import Image

from common.data.images import copies

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")


def write_patients():
    for number in range(140):
        save(Path(f"photos/{'ab'[number // 70]}/patient{number // 7}_slice{number % 7}.png"), noise(number))


def patients(split):
    return {name.split("_")[0] for name in split.names()}


@pytest.mark.parametrize("flags", ["--val-fraction 0.17", "--fold 2/3", r"--group-by patient\d+"])
def test_a_patients_images_stay_on_one_side(flags):
    write_patients()
    data = photos(flags)
    assert not patients(data.train) & patients(data.evaluation[0]) and 20 < len(data.evaluation[0]) < 60
    assert patients(photos("--group-by none").train) & patients(photos("--group-by none").evaluation[0])
    assert "does not match a/patient0" in refusal(photos, "--group-by scan")


@pytest.mark.parametrize("flags", ["", "--group-by none", r"--group-by patient\d+"])
def test_the_folds_hold_each_sample_out_once(flags):
    write_patients()
    held = [name for fold in range(1, 5) for name in photos(f"{flags} --fold {fold}/4").evaluation[0].names()]
    assert len(held) == len(set(held)) == 140


def test_equal_samples_stay_together_and_a_scored_image_is_not_trained_on():
    for number in range(60):
        save(Path(f"photos/train/{number % 2}/{number}.png"), noise(number % 20))
    save(Path("photos/test/0/copy.png"), noise(0))
    save(Path("photos/test/1/new.png"), noise(99))
    for data in photos("--val-fraction 0.2"), photos("--val-fraction 0.2 --group-by none"):
        assert not any(np.isin(split.hashes, data.train.hashes).any() for split in data.evaluation)
    data = table(x=np.tile(X[:100], 4), y=np.tile(X[:100], 4), name=[f"row{n}" for n in range(400)])
    assert len(data.evaluation[0]) % 4 == 0 and not np.isin(data.evaluation[0].hashes, data.train.hashes).any()


def test_a_dated_table_holds_out_its_latest_days_and_subjects_must_be_named():
    days = pd.date_range("2020-01-01", periods=40).repeat(10).astype(str)
    data = table("--drop day", day=days[::-1])
    assert sorted(data.evaluation[0].rows) == list(range(80)) and "latest rows by day" in str(data.summary["origins"])
    assert set(table("--order-by x").evaluation[0].rows) == set(np.argsort(X)[-80:])
    subjects = np.arange(400) // 10 * 7 % 40
    assert "--group-by 'subject'" in refusal(lambda: table("--drop subject", subject=subjects))
    data = table("--group-by subject", subject=subjects)
    assert not set(subjects[data.train.rows]) & set(subjects[data.evaluation[0].rows]) and data.spec["features"] == 1


@pytest.mark.parametrize("flags", ["", "--group-by none", r"--group-by p\d+", "--fold 2/4"])
def test_turned_and_brightened_copies_stay_on_one_side(flags):
    for number in range(40):
        picture = noise(number, 32, 32) // 2
        save(Path(f"photos/{number % 2}/p{number}.png"), picture)
        save(Path(f"photos/{number % 2}/p{number + 500}.png"), np.rot90(picture, number)[::-1] + 30)
    data = colour_photos(flags)
    trained, held = (
        {int(Path(name).stem[1:]) % 500 for name in each.names()} for each in (data.train, *data.evaluation)
    )
    assert not trained & held and 4 <= len(held) <= 16


def test_an_image_that_every_group_has_is_not_on_both_sides():
    for patient in range(10):
        save(Path(f"photos/0/p{patient}_logo.png"), noise(99, 32, 32))
        for number in range(4):
            save(Path(f"photos/{number % 2}/p{patient}_{number}.png"), noise(4 * patient + number, 32, 32))
    data = colour_photos(r"--group-by p\d+")
    assert (len(data.train), len(data.evaluation[0])) == (32, 10)
    assert not np.isin(data.evaluation[0].hashes, data.train.hashes).any()


def test_copies_are_found_across_blocks(monkeypatch):
    monkeypatch.setattr(copies, "BLOCK", 64)
    originals = np.stack([noise(number, 24, 24) for number in range(300)])
    kinds = copies.kinds(np.concatenate([originals, originals[:, ::-1]]), np.arange(600))
    assert kinds.tolist() == [*range(300)] * 2


def test_the_hold_out_is_spread_through_each_class():
    for number in range(100):
        save(Path(f"photos/{number // 50}/{number}.png"), noise(number))
    held = sorted(int(Path(name).stem) for name in colour_photos().evaluation[0].names())
    assert held == [number for number in range(100) if number % 10 >= 8]


@pytest.mark.parametrize("name", ["{kind}_{number}", "{kind}/exp{exposure}_num_{number}"])
def test_each_kind_of_defect_is_on_both_sides(name):
    for kind, count in ("crack", 6), ("dent", 6), ("free", 30):
        for number in range(count):
            stem = name.format(kind=kind, number=number, exposure=number % 6)
            save(Path(f"masks/images/{stem}.png"), noise(count * len(kind) + 100 * number))
            save(Path(f"masks/masks/{stem}.png"), stripes(0, kind != "free"))
    data = masks()
    for split in data.train, *data.evaluation:
        assert all(any(kind in each for each in split.names()) for kind in ("crack", "dent", "free"))


def test_a_videos_frames_are_cut_only_once():
    scene = np.asarray(Image.fromarray(noise(0, 3, 60)).resize((960, 32), Image.Resampling.BICUBIC))
    for number in range(100):
        save(Path(f"photos/{number // 50}/{number}.png"), scene[:, 4 * number : 4 * number + 32])
    held = sorted(int(Path(name).stem) for name in colour_photos().evaluation[0].names())
    assert held == [*range(40, 50), *range(90, 100)]


def test_check_data_lists_what_is_held_out_and_counts_each_split(capsys):
    class_folders(Path("photos"), each=5)
    with pytest.raises(SystemExit):
        colour_photos("--check-data --output-dir check")
    assert json.loads(Path("check/held_out.json").read_text()) == ["cat/4.png", "dog/4.png"]
    assert ["cat", "4", "1"] in [line.split() for line in capsys.readouterr().out.splitlines()]


def write_named(names):
    for number, name in enumerate(names):
        save(Path("photos", name), noise(number))


def shares_by_class(data):
    return np.bincount(data.train.arrays["targets"][data.evaluation[0].rows]) / np.bincount(
        data.train.arrays["targets"]
    )


@pytest.mark.parametrize("name", ["{}/patient{}_slice{}.png", "{}/patient{}/{}.png", "{0}/{0}_patient{1}_{2}.png"])
@pytest.mark.parametrize("flags", ["", "--fold 2/5", r"--group-by patient\d+"])
def test_a_patient_in_two_classes_is_on_one_side(name, flags):
    sizes = np.random.default_rng(0).integers(1, 7, (2, 25))
    slices = [
        (kind, each, n) for kind, row in zip(["well", "ill"], sizes) for each in range(25) for n in range(row[each])
    ]
    write_named(name.format(*each) for each in slices)
    data = photos(flags)
    trained, held = ({re.search(r"patient\d+", x)[0] for x in each.names()} for each in (data.train, *data.evaluation))
    assert not trained & held and shares_by_class(data) == pytest.approx([0.2, 0.2], abs=0.04)


def test_photos_with_names_of_their_own_give_a_fifth_and_each_lies_in_one_fold():
    write_named(f"{kind}/stock-{word}-1048.png" for kind in ("cat", "dog", "owl") for word in "abcdefghi")
    assert shares_by_class(photos()) == pytest.approx([2 / 9] * 3)
    held = [name for fold in range(1, 6) for name in photos(f"--fold {fold}/5").evaluation[0].names()]
    assert len(held) == len(set(held)) == 27


def test_exposures_of_one_object_are_no_subjects_and_a_shared_blank_leaves_subjects_whole():
    for number, exposure in itertools.product(range(40), range(4)):
        save(Path(f"photos/{number % 2}/exp{exposure}_{number}.png"), noise(number, 32, 32) // 2 + 20 * exposure)
    assert shares_by_class(photos()) == pytest.approx([0.2, 0.2])
    shutil.rmtree("photos")
    write_patients()
    for patient, number in itertools.product(range(20), range(7, 11)):
        save(Path(f"photos/{'ab'[patient // 10]}/patient{patient}_slice{number}.png"), noise(999))
    data = photos()
    trained, held = (
        {name.split("_")[0] for name in each.names() if re.search("slice[0-6].png", name)}
        for each in (data.train, *data.evaluation)
    )
    assert held and not trained & held


def test_a_column_groups_the_masks_of_a_parquet_file():
    def cell(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    Path("masks").mkdir()
    rows = [{"image": cell(noise(n)), "mask": cell(stripes(0, 1)), "patient": f"p{n % 10}"} for n in range(40)]
    pd.DataFrame(rows).to_parquet("masks/train.parquet")
    data = masks("--group-by patient")
    assert len(data.evaluation[0]) == 8 and not set(data.train.rows % 10) & set(data.evaluation[0].rows % 10)


def test_a_subject_whose_name_has_only_the_others_words_stays_whole():
    subjects = ["scan", *(f"scan_{letter}" for letter in "abcdefghijk")]
    write_named(f"{kind}/{kind}_{each}_{n}.png" for kind in ("ill", "well") for each in subjects for n in range(6))
    for fold in range(1, 4):
        data = photos(f"--fold {fold}/3")
        trained, held = ({name[:-5] for name in each.names()} for each in (data.train, *data.evaluation))
        assert not trained & held
