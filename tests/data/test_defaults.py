"""What follows from --data alone: the recipe, the sizes, the columns and the baseline."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import parse, predict, refusal, script, train, words
from loaded import QUICK, RUN, X, masks, score, table
from made_data import class_folders, mask_folders, noise, save, stripes

from common.data import load_images

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")


@pytest.mark.parametrize(
    ("name", "own"),
    [("cifar100", "transfer"), ("segmentation", "transfer"), ("regression", "table"), ("fashion_mnist", "fast")],
)
def test_the_recipe_follows_the_data(name, own):
    def recipe(flags):
        return script(name).parse_args(words(flags)).recipe

    assert (recipe(""), recipe("--data synthetic"), recipe("--data mine")) == ("reference", "reference", own)
    Path("data/cifar-100-python").mkdir(parents=True)
    assert recipe("--data data") == ("reference" if name in ("cifar100", "fashion_mnist") else own)


@pytest.mark.parametrize(("shape", "side", "resize"), [((20, 20), 96, None), ((300, 400), 224, "stretch")])
def test_the_size_follows_the_photos_and_no_crop_cuts_much_away(shape, side, resize):
    for number in range(4):
        save(Path(f"photos/{number % 2}/{number}.png"), noise(number, *shape))
    spec = load_images(parse("cifar100", "--recipe transfer --data photos"), 3, 10).spec
    assert (spec["image_size"], spec.get("resize")) == ([side, side], resize)


def test_columns_are_read_for_what_they_are():
    columns = {"code": [f"{n % 7:05}" for n in range(400)], "power": [f"{n % 90} hp" for n in range(400)]}
    columns |= {
        "id": np.arange(1001, 1401),
        "until": [f"2024-0{1 + n % 9}-13" if n % 5 else "9999-12-31" for n in range(400)],
    }
    treatments = table(**columns).summary["treatments"]
    assert list(treatments.values()) == [
        "numeric",
        "categorical (7 categories)",
        "numeric (in hp)",
        "dates (gaps are flagged)",
    ]
    assert "cannot classify a table" in refusal(lambda: table(y=["yes", "no"] * 200))


def test_a_skewed_target_is_learnt_on_a_log_scale_and_predicted_in_its_own_units():
    table(y=np.exp(5 + 2.5 * X))
    outcome = train("regression", RUN, QUICK, "--epochs 30 --log-scale")
    predict(RUN, Path("t.csv"), Path("out.csv"))
    predicted = pd.read_csv("out.csv")
    assert (predicted.prediction / predicted.y - 1).abs().max() < 0.05 and outcome["validation"]["r2"] > 0.99
    assert score("t.csv") == outcome["validation"]


def test_a_result_has_its_baseline_and_score_leaves_out_what_was_trained_on(capsys):
    class_folders(class_folders(Path("photos"), ["a"], each=20), ["c", "b"], each=5)
    for file in Path("photos/c").iterdir():
        save(file, noise(1000 + int(file.stem)))
    outcome = train("fashion_mnist", RUN, "--data photos --lr 0.5 --epochs 1 --max-steps 1 --image-size 4 --lr 0")
    assert outcome["baseline"]["accuracy"] == pytest.approx(4 / 6) and outcome["validation"]["top5_accuracy"] is None
    said = capsys.readouterr().out
    assert "baseline" in said and f"never predicted: {outcome['validation']['never_predicted'][0]}" in said
    save(shutil.copytree("photos", Path("grown")) / "a/new.png", noise(5000))
    assert [score(*each)["samples"] for each in (["photos"], ["grown"], ["grown", "--split train"])] == [6, 7, 31]


def test_suffixed_pairs_with_masks_at_half_the_size():
    for number in range(5):
        save(Path(f"masks/images/{number}_image.png"), noise(number))
        save(Path(f"masks/masks/{number}_mask.png"), stripes(0, 1, height=6, width=8))
    assert (masks().train.arrays["targets"] == stripes(0, 1)).all()


@pytest.mark.parametrize("flags", ["", "--images */images/{id}.png --masks */masks/{id}.png"])
def test_each_scene_may_have_a_folder_and_is_held_out_whole(flags):
    for number in range(18):
        scene, part = divmod(number, 3)
        save(Path(f"masks/Scene {scene}/images/part_{part}.png"), noise(number))
        save(Path(f"masks/Scene {scene}/masks/part_{part}.png"), stripes(0, *[1] * (1 + scene)))
    data = masks(flags)
    assert len({Path(name).parts[0] for name in data.evaluation[0].names()}) == 1 and len(data.evaluation[0]) == 3
    assert all(np.array_equal(data.train.arrays["targets"][3 * n], stripes(0, *[1] * (1 + n))) for n in range(6))


def test_labels_beside_images_are_masks():
    mask_folders(Path("masks/train"), [stripes(0, 1)] * 5)
    Path("masks/train/masks").rename("masks/train/labels")
    assert len(masks().train) == 4
