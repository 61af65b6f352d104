"""Which file is what, in the forms in which data sets are downloaded."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import parse, refusal, train, without_recipes_share
from made_data import class_folders, mask_folders, noise, save, stripes
from PIL import Image

from common.data import load_images, load_segmentation

THIRDS = {"train": range(5), "val": range(5, 8), "test": range(8, 10)}


def photos(root, flags=""):
    return load_images(without_recipes_share(parse("cifar100", "--data", root, flags)), 3, 10)


def masks(root, flags=""):
    return load_segmentation(parse("segmentation", "--data", root, flags))


def sizes(data):
    return list(data.summary["splits"].values())


def write_pairs(root, image, mask, ids=(0, 1), names=("train", "val", "test")):
    for split, numbers in zip(names, THIRDS.values()):
        for number in numbers:
            save(root / image.format(split=split, id=number), noise(number))
            save(root / mask.format(split=split, id=number), stripes(*ids, *[ids[0]] * (number % 3)))
    return root


@pytest.mark.parametrize("wrapper", ["", "archive/inner"])
@pytest.mark.parametrize(
    ("image", "mask", "expected"),
    [
        ("images/{split}/{id}.png", "masks/{split}/{id}.png", [5, 3, 2]),
        ("images/{split}/{id}.jpg", "annotations/{split}/{id}.png", [5, 3, 2]),
        ("{split}/{id}_jpg.rf.ab.jpg", "{split}/{id}_jpg.rf.ab_mask.png", [5, 3, 2]),
        ("{split}/image/{id}.png", "{split}/label/{id}.png", [5, 3, 2]),
        ("train/{id}.jpg", "train_masks/{id}_mask.gif", [8, 2]),
        ("JPEGImages/{id}.jpg", "SegmentationClass/{id}.png", [8, 2]),
    ],
)
def test_a_known_layout_needs_only_its_folder(tmp_path, wrapper, image, mask, expected):
    write_pairs(tmp_path / wrapper, image, mask)
    data = masks(tmp_path)
    assert sizes(data) == expected
    for name, mask in zip(data.train.names(), data.train.arrays["targets"][data.train.rows]):
        number = int(name.rpartition("/")[2][0])
        assert (mask == stripes(0, 1, *[0] * (number % 3))).all()


def test_vocs_lists_give_the_splits_and_its_other_photos_are_passed_over(tmp_path):
    write_pairs(tmp_path, "JPEGImages/{id}.jpg", "SegmentationClass/{id}.png")
    save(tmp_path / "JPEGImages/for-detection.jpg", noise(99))
    (lists := tmp_path / "ImageSets/Segmentation").mkdir(parents=True)
    for name, text in {"train": "0 1 2", "val": "3 4", "trainval": "0 1 2 3 4"}.items():
        (lists / f"{name}.txt").write_text(text.replace(" ", "\r\n"))
    assert masks(tmp_path).evaluation[0].names() == ["JPEGImages/3.jpg", "JPEGImages/4.jpg"]
    assert sizes(masks(tmp_path)) == [3, 2]


def test_cityscapes_has_its_own_classes_and_no_test_labels(tmp_path):
    names = "leftImg8bit/{split}/town/{id}_leftImg8bit.png", "gtFine/{split}/town/{id}_gtFine_labelIds.png"
    data = masks(write_pairs(tmp_path, *names, ids=(7, 26, 1)))
    assert (sizes(data), data.spec["classes"]) == ([5, 3], ["road", "car"]) and data.summary["ignored_share"] > 0.2


def test_roboflows_table_names_the_classes(tmp_path):
    write_pairs(tmp_path, "{split}/{id}.jpg", "{split}/{id}_mask.png", names=("train", "valid", "test"))
    (tmp_path / "train/_classes.csv").write_text("Pixel Value, Class\n0, background\n1, crack\n")
    assert masks(tmp_path).spec["classes"] == ["background", "crack"]


def test_any_other_layout_takes_patterns(tmp_path):
    write_pairs(tmp_path, "rgb/{split}/a/{id}.jpg", "gt/{split}/b/{id}_labels.png")
    assert "--images" in refusal(masks, tmp_path)
    assert sizes(masks(tmp_path, "--images rgb/{split}/*/{id}.jpg --masks gt/{split}/*/{id}_labels.png")) == [5, 3, 2]
    assert "meant for scoring" in refusal(masks, tmp_path, "--images rgb/*/a/{id} --masks gt/*/b/{id}_labels")


@pytest.mark.parametrize("suffix", ["", ".png"])
def test_a_table_of_labels(tmp_path, suffix):
    for folder in "train_images", "test_images":
        for number in range(10):
            save(tmp_path / folder / f"{number:03}.png", noise(number + len(folder)))
    (tmp_path / "train.csv").write_text("id,label\n" + "".join(f"{n:03}{suffix},{n % 2 * 8 + 2}\n" for n in range(10)))
    assert "--labels train.csv" in refusal(photos, tmp_path)
    data = photos(tmp_path, "--labels train.csv")
    assert (sizes(data), data.spec["classes"], data.summary["skipped"]) == ([8, 2], ["2", "10"], ["test_images"])
    assert data.train.arrays["targets"].tolist() == [0, 1] * 5


def test_doubled_and_prefixed_split_folders(tmp_path):
    for name in "seg_train", "seg_test":
        class_folders(tmp_path / name / name)
    data = photos(tmp_path)
    assert (data.spec["classes"], list(data.summary["splits"])) == (["cat", "dog"], ["train", "test"])


@pytest.mark.parametrize("name", ["eval", "dev"])
def test_other_names_for_validation_and_an_unlabelled_test_split(tmp_path, name):
    for folder, classes in ("train", "ab"), (name, "ab"), ("test", ["unknown"]), ("extra", "ab"):
        class_folders(tmp_path / folder, classes)
    summary = photos(tmp_path).summary
    assert summary["splits"] == {"train": 6, "validation": 6} and set(summary["skipped"]) == {"test/unknown", "extra"}


def test_a_split_with_no_class_in_common_is_refused(tmp_path):
    class_folders(tmp_path / "train", "ab")
    class_folders(tmp_path / "val", "cd")
    assert "shares no class" in refusal(photos, tmp_path)


def test_the_hold_out_has_every_class_that_it_can(tmp_path):
    class_folders(class_folders(class_folders(tmp_path, "a", 30), "bcde", 2), "f", 1)
    data = photos(tmp_path)
    kept, held = (set(split.arrays["targets"][split.rows]) for split in (data.train, *data.evaluation))
    assert (kept, held) == (set(range(6)), set(range(5))) and sorted(
        [*data.train.rows, *data.evaluation[0].rows]
    ) == list(range(39))


def test_a_whole_cache_is_only_read(tmp_path, monkeypatch):
    digest = photos(class_folders(tmp_path)).digest
    monkeypatch.setattr("common.data.cache.Lock", lambda *_, **__: pytest.fail("a read-only cache has no lock"))
    monkeypatch.setattr("pathlib.Path.mkdir", lambda *_, **__: pytest.fail("nor can it get a folder"))
    assert photos(tmp_path).digest == digest


@pytest.mark.parametrize("name", ["cifar100", "segmentation", "regression"])
def test_check_data_says_and_draws_what_a_run_would_use(tmp_path, name):
    flags = ["--data", source := tmp_path / "data", "--max-steps 1"]
    if name == "regression":
        source.write_text("a,kind,y\n" + "".join(f"{n / 2},{'uv'[n % 2]},{n * n}\n" for n in range(20)))
        flags += ["--target y"]
    else:
        class_folders(source) if name == "cifar100" else mask_folders(source, [stripes(0, 1, 2, 255)] * 5)
        flags += ["--model compact"] * (name == "cifar100")
    with pytest.raises(SystemExit, match="^0$"):
        train(name, folder := tmp_path / "run", *flags, "--check-data")
    assert {path.name for path in folder.iterdir()} == {"data.json", "data.png", "held_out.json"} and np.ptp(
        Image.open(folder / "data.png")
    )
    checked = json.loads((folder / "data.json").read_text())
    expected = {"cifar100": ("classes", ["cat", "dog"]), "segmentation": ("ignored_share", 0.25)}
    key, value = expected.get(name, ("columns", ["a", "kind"]))
    shutil.rmtree(folder)
    assert train(name, folder, *flags)["train_samples"] == checked["splits"]["train"] and checked[key] == value
    assert json.loads((folder / "data.json").read_text()) == checked


def test_a_stray_parquet_file_leaves_class_folders_as_they_are(tmp_path, capsys):
    clean = load_images(parse("cifar100", "--data", class_folders(tmp_path)), 3, 100)
    pd.DataFrame({"file": ["0.png"] * 9, "size": range(9)}).to_parquet(tmp_path / "notes.parquet")
    assert load_images(parse("cifar100", "--data", tmp_path), 3, 100).digest == clean.digest
    assert "notes.parquet is not read" in capsys.readouterr().err


def tagged(root, labels, flags=""):
    for number in range(3 * len(labels)):
        save(root / f"{number}.png", noise(number))
    rows = (f"{number}.png,{labels[number % len(labels)]}\n" for number in range(3 * len(labels)))
    (root / "tags.csv").write_text("file,labels\n" + "".join(rows))
    return photos(root, f"--labels tags.csv {flags}").spec["classes"]


def test_a_table_of_file_names_alone_is_refused(tmp_path):
    save(tmp_path / "0.png", noise(0))
    (tmp_path / "names.csv").write_text("file\n0.png\n")
    assert "no column of labels" in refusal(photos, tmp_path, "--labels names.csv")


@pytest.mark.parametrize("joiner", [" ", "|", ";"])
def test_several_labels_to_an_image_are_not_taken_for_classes_in_silence(tmp_path, joiner):
    labels = [joiner.join(tags) for tags in ("r", "g", "rg", "gb", "rgb")]
    assert "several labels each" in refusal(tagged, tmp_path, labels)
    assert tagged(tmp_path, labels, "--accept several-labels") == sorted(labels)


def test_names_of_several_words_and_na_are_classes(tmp_path):
    labels = ["NA", "oak tree", "palm tree", "tree"]
    assert "NA is taken for a class" in refusal(tagged, tmp_path, labels)
    assert tagged(tmp_path, labels, "--accept gap-labels") == labels


@pytest.mark.parametrize(
    ("image", "mask", "flags"),
    [
        ("{id}.png", "{id}_mask.png", "--images {id}.png --masks {id}_mask.png"),
        ("images/{id}.png", "masks/{id}.png", ""),
    ],
)
def test_a_second_mask_is_named(tmp_path, image, mask, flags):
    write_pairs(tmp_path, image, mask)
    save(tmp_path / (second := mask.format(id=3).replace(".png", "_1.png")), stripes(1, 0))
    assert f"{second}: it seems to be a second mask. Merge" in refusal(masks, tmp_path, flags)
