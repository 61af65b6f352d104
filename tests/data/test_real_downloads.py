"""Image sets as they are downloaded: they load, are held out fairly, and give what a paper reports."""

import csv
import json
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import parse, predict, refusal, script, train
from made_data import class_folders, mask_folders, noise, save, stripes
from PIL import Image
from sklearn import metrics as reference

from common.augment import move_masks, preprocess
from common.data import load_images, load_segmentation
from common.data.images import copies
from common.metrics import ClassificationMetrics, SegmentationMetrics

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")


def photos(flags=""):
    return load_images(parse("cifar100", "--data photos", flags), 3, 10)


def masks(flags=""):
    return load_segmentation(parse("segmentation", "--data masks", flags))


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8-sig").splitlines()))


@pytest.mark.parametrize("flags", ["", "--group-by none", r"--group-by p\d+", "--fold 2/4"])
def test_turned_and_brightened_copies_stay_on_one_side(flags):
    for number in range(40):
        picture = noise(number, 32, 32) // 2
        save(Path(f"photos/{number % 2}/p{number}.png"), picture)
        save(Path(f"photos/{number % 2}/p{number + 500}.png"), np.rot90(picture, number)[::-1] + 30)
    data = photos(flags)
    trained, held = (
        {int(Path(name).stem[1:]) % 500 for name in each.names()} for each in (data.train, *data.evaluation)
    )
    assert not trained & held and 4 <= len(held) <= 16


def test_an_image_that_every_group_has_is_not_on_both_sides():
    for patient in range(10):
        save(Path(f"photos/0/p{patient}_logo.png"), noise(99, 32, 32))
        for number in range(4):
            save(Path(f"photos/{number % 2}/p{patient}_{number}.png"), noise(4 * patient + number, 32, 32))
    data = photos(r"--group-by p\d+")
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
    held = sorted(int(Path(name).stem) for name in photos().evaluation[0].names())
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
    held = sorted(int(Path(name).stem) for name in photos().evaluation[0].names())
    assert held == [*range(40, 50), *range(90, 100)]


def test_roboflows_one_hot_tables_need_no_flag():
    for split, first in ("train", 0), ("valid", 50):
        lines = ["filename, Blue, Dark red, Unlabeled"]
        for number in range(6):
            save(Path(f"photos/{split}/{number}.png"), noise(first + number))
            lines.append(", ".join([f"{number}.png", *(str(int(number % 3 == column)) for column in range(3))]))
        Path(f"photos/{split}/_classes.csv").write_text("\n".join(lines))
    data = photos()
    assert data.spec["classes"] == ["Blue", "Dark red"]
    assert [each.arrays["targets"].tolist() for each in (data.train, *data.evaluation)] == [[0, 1, 0, 1]] * 2
    Path("photos/valid/_classes.csv").write_text("\n".join([f"{lines[0]},notes", *(f"{x}," for x in lines[1:])]))
    assert photos().evaluation[0].arrays["targets"].tolist() == [0, 1, 0, 1]
    Path("photos/valid/_classes.csv").write_text("\n".join([f"{lines[0]},notes", *(f"{x},ok" for x in lines[1:])]))
    assert "remove the other columns" in refusal(photos)
    Path("photos/valid/_classes.csv").write_text("\n".join([*lines[:-1], "5.png, 1, 1, 0"]))
    assert "line 7: it marks several classes" in refusal(photos)


def test_a_number_names_a_padded_file():
    for number in range(1, 11):
        save(Path(f"photos/{number:03}.bmp"), noise(number))
    Path("labels.csv").write_text("id,class\n" + "".join(f"{number},{'ab'[number > 4]}\n" for number in range(1, 11)))
    assert photos("--labels labels.csv").train.arrays["targets"].tolist() == [0] * 4 + [1] * 6


def test_suffixed_pairs_with_masks_at_half_the_size():
    for number in range(5):
        save(Path(f"masks/images/{number}_image.png"), noise(number))
        save(Path(f"masks/masks/{number}_mask.png"), stripes(0, 1, height=6, width=8))
    assert (masks().train.arrays["targets"] == stripes(0, 1)).all()


def test_accepted_stray_ids_are_ignored():
    (stray := stripes(0, 1))[0, 0] = 7
    mask_folders(Path("masks"), [stray, *[stripes(0, 1)] * 4])
    data = masks("--accept stray-ids")
    assert data.spec["mask_ids"] == [0, 1] and data.train.arrays["targets"][0, 0, 0] == -1


def test_the_class_scores_are_scikit_learns():
    truth, guesses = np.random.default_rng(0).integers(3, size=(2, 60))
    found = ClassificationMetrics({"classes": list("abc")})
    found.add_measured(torch.zeros(60), torch.tensor(truth), torch.tensor(guesses), torch.zeros(60))
    scores = found.scores()
    assert scores["confusion"] == reference.confusion_matrix(truth, guesses).tolist()
    for name, function in ("class_precision", reference.precision_score), ("class_f1", reference.f1_score):
        assert list(scores[name].values()) == pytest.approx(function(truth, guesses, average=None))


def test_dice_is_the_pixels_f1_and_the_foreground_is_the_rarer_class():
    truth, guesses = torch.tensor(np.random.default_rng(0).random((2, 1, 9, 9)) < 0.8).long()
    found = SegmentationMetrics({"classes": ["line", "paper"]})
    found.add(torch.stack([1 - guesses, guesses], 1).float(), truth, torch.zeros(1, 9, 9, 3), truth)
    scores, f1 = found.scores(), reference.f1_score(truth.flatten(), guesses.flatten(), average=None)
    assert [*scores["class_dice"].values(), scores["dice"]] == pytest.approx([*f1, f1.mean()])
    assert scores["foreground_iou"] == scores["class_iou"]["line"]


def test_rotate_gives_all_eight_views_and_moves_masks_alike():
    args = Namespace(**vars(parse("segmentation", "--rotate")))
    mask, keys = torch.arange(16).view(4, 4), torch.arange(100)
    moved = move_masks(mask.expand(100, 4, 4), args, keys)
    images = preprocess(mask.byte().view(1, 4, 4, 1).expand(100, 4, 4, 1), args, keys)
    views = {str(each.rot90(turns).tolist()) for each in (mask, mask.T) for turns in range(4)}
    assert {str(each.tolist()) for each in moved} == views and (255 * images[:, 0]).round().equal(moved.float())


def test_probabilities_and_training_further_on_some_of_the_classes(capsys):
    class_folders(Path("photos"), ["a", "b", "c"], each=5)
    train("fashion_mnist", Path("first"), "--epochs 1 --data photos")
    class_folders(Path("later"), ["b", "c"], each=12)
    train("fashion_mnist", Path("further"), "--epochs 1 --lr 0 --pretrained first --data later")
    for run in "first", "further":
        predict(Path(run), Path("photos"), Path(f"{run}.csv"), "--probabilities")
    assert rows_of("first.csv") == rows_of("further.csv")
    script("score").main(parse("score", "first --data photos --output scores --probabilities"))
    for row in rows_of("first.csv") + rows_of("scores/samples.csv"):
        assert sum(float(row[f"p_{name}"]) for name in "abc") == pytest.approx(1, abs=1e-5)
        assert row[f"p_{row['prediction']}"] == row["confidence"]

    class_folders(Path("others"), ["c", "d"], each=12)
    train("fashion_mnist", Path("other"), "--epochs 1 --pretrained first --data others")
    assert "These classes go: a, b" in capsys.readouterr().err


def test_a_scene_is_asked_about_and_its_mask_has_a_palette():
    mask_folders(Path("masks"), [stripes(0, 1, 2, height=16)] * 5)
    train("segmentation", Path("first"), "--epochs 1 --data masks")
    mask_folders(Path("later"), [stripes(0, 2, height=16)] * 12)
    train("segmentation", run := Path("run"), "--epochs 1 --data later --pretrained first")
    assert json.loads((run / "model.json").read_text())["spec"]["mask_ids"] == [0, 1, 2]
    scene = save(Path("scene.png"), noise(0, 40, 40))
    assert "--longest-side 40" in refusal(predict, run, scene, Path("out"))
    predict(run, scene, Path("out"), "--longest-side 40")
    mask = Image.open("out/scene.png")
    assert np.asarray(mask).max() <= 2 and np.asarray(mask.convert("RGB")).max() > 100


def test_check_data_lists_what_is_held_out_and_counts_each_split(capsys):
    class_folders(Path("photos"), each=5)
    with pytest.raises(SystemExit):
        photos("--check-data --output-dir check")
    assert json.loads(Path("check/held_out.json").read_text()) == ["cat/4.png", "dog/4.png"]
    assert ["cat", "4", "1"] in [line.split() for line in capsys.readouterr().out.splitlines()]
