"""With --data alone: the recipe, a hold-out that does not leak, the columns, the doubts and the baseline."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import parse, predict, refusal, results, rewind, script, train, weight_gap, words
from made_data import class_folders, mask_folders, noise, save, stripes
from safetensors.torch import load_file

from common.cli.compare import compare
from common.data import load_images, load_segmentation, load_table

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")
RNG = np.random.default_rng(0)
X = RNG.normal(size=400).round(3)
RUN = Path("run")
QUICK = "--recipe small-table --epochs 8 --target y --data t.csv"


def table(flags="", **columns):
    pd.DataFrame({"x": X, "y": 3 * X} | columns).to_csv("t.csv", index=False)
    return load_table(parse("regression", "--data t.csv --target y", flags))


def photos(flags=""):
    return load_images(parse("fashion_mnist", "--data photos", flags), 1, 10)


def score(data, *flags):
    script("score").main(parse("score", RUN, "--data", data, "--output scores", *flags))
    return json.loads(Path("scores/scores.json").read_text())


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


@pytest.mark.parametrize(
    ("name", "y"), [("sentinels", np.where(X > 1.5, -999, X)), ("wild-target", np.where(X[17] == X, 9999, X))]
)
def test_a_doubtful_target_stops_the_run_until_it_is_accepted(name, y):
    assert f"--accept {name}" in refusal(lambda: table(y=y))
    assert len(table(f"--accept {name}", y=y).train) > 300


def with_a_stray_pixel():
    (mask := stripes(0, 1))[0, 0] = 7
    return [mask, *[stripes(0, 1)] * 4]


@pytest.mark.parametrize(
    ("name", "masks"),
    [
        ("stray-ids", with_a_stray_pixel()),
        ("instances", [stripes(*range(count)) for count in (3, 4, 5, 6)]),
        ("ignored-pixels", [stripes(0, 1, 255)] * 4),
    ],
)
def test_doubtful_masks_stop_the_run_until_they_are_accepted(name, masks):
    mask_folders(Path("masks"), masks)
    assert f"--accept {name}" in refusal(load_segmentation, parse("segmentation", "--data masks"))
    assert load_segmentation(parse("segmentation", "--data masks --accept", name)).spec["classes"]


@pytest.mark.parametrize("change", [{"x": ""}, {"x": 1000 + X}, {"sex": "M"}])
def test_prediction_stops_where_most_of_a_column_is_unlike_training(change):
    table(sex=["male", "female"] * 200)
    train("regression", RUN, QUICK)
    pd.read_csv("t.csv").assign(**change).to_csv("new.csv", index=False)
    assert f"column {next(iter(change))} is" in refusal(predict, RUN, Path("new.csv"), Path("out.csv"))
    assert not Path("out.csv").exists()
    predict(RUN, Path("new.csv"), Path("out.csv"), "--accept drift")


def test_a_tool_replaces_only_its_own_unedited_output():
    table()
    train("regression", RUN, QUICK)
    for _ in range(2):
        predict(RUN, Path("t.csv"), out := Path("out.csv"))
    out.write_text(out.read_text() + "my note\n")
    assert "--overwrite" in refusal(predict, RUN, Path("t.csv"), out) and "my note" in out.read_text()
    predict(RUN, Path("t.csv"), out, "--overwrite")
    Path("scores").mkdir()
    Path("scores/samples.csv").write_text("mine")
    assert "samples.csv" in refusal(score, "t.csv")


@pytest.mark.parametrize("form", ["index", "absolute", "prefixed", "letters"])
def test_tables_of_labels_as_people_save_them(form):
    files = [save(Path(f"photos/im{number}.png"), noise(number)) for number in range(9)]
    names = [{"absolute": file.resolve(), "prefixed": file}.get(form, file.name) for file in files]
    labels = ["a", "A", "x²"] if form == "letters" else ["cat", "dog", "x2"]
    pd.DataFrame({"file": names, "label": labels * 3}).to_csv("labels.csv", index=form == "index")
    assert photos("--labels labels.csv").spec["classes"] == sorted(labels)


def test_class_names_that_differ_in_case_are_doubted_and_reach_no_terminal_raw(capsys):
    class_folders(Path("photos"), ["cat", "Cat", "\x1b[2Jdog"])
    assert "--accept label-case" in refusal(photos) and "\x1b" not in capsys.readouterr().out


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


def test_compare_gives_the_folds_mean(capsys):
    table()
    scores = [
        train("regression", Path(f"fold{n}"), QUICK, f"--epochs 1 --fold {n}/2")["validation"]["mae"] for n in (1, 2)
    ]
    compare([Path("fold1"), Path("fold2")])
    assert f"{np.mean(scores):.4f} ± {np.std(scores, ddof=1):.4f}" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["cifar100", "fashion_mnist", "segmentation", "regression"])
def test_a_run_is_trained_further_with_its_head_and_resumes_without_its_source(name):
    table()
    class_folders(Path("photos"), each=5)
    mask_folders(Path("masks"), [stripes(0, 1)] * 5)
    data = {"segmentation": "masks", "regression": "t.csv"}.get(name, "photos")
    own = {"cifar100": "--model compact --image-size 8", "regression": "--target y --hidden 3"}.get(name, "")
    train(name, source := Path("source"), "--epochs 1 --data", data, own)
    train(name, RUN, flags := f"--epochs 2 --lr 0 --pretrained source --data {data}")
    before, after = (load_file(each / "model.safetensors") for each in (source, RUN))
    assert all(before[key].equal(after[key]) for key in before if key.endswith("weight"))
    stopped = rewind(RUN, Path("stopped"), results(RUN)["steps"] // 2)
    shutil.rmtree(source)
    assert train(name, stopped, flags)["resumed_from_step"] and weight_gap(stopped, RUN) == 0


def test_other_classes_get_a_new_head():
    train("fashion_mnist", Path("source"), "--epochs 1 --lr 1 --seed 1 --data", class_folders(Path("photos"), each=5))
    others = class_folders(Path("others"), ["x", "y"], each=9)
    train("fashion_mnist", RUN, "--epochs 1 --lr 0 --pretrained source --data", others)
    before, after = (load_file(Path(each, "model.safetensors")) for each in ("source", RUN))
    assert [torch.equal(before[f"{layer}.weight"], after[f"{layer}.weight"]) for layer in (1, 3, 5)] == [
        True,
        True,
        False,
    ]
