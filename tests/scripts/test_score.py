"""score.py."""

import json
import shutil

import pytest
from finished_runs import RUNS, every_script, read, score
from helpers import checkpoint_steps, launch_command, logged, predict, refusal, results, rewind, run, script_file, train
from made_data import class_folders, noise, save
from PIL import Image
from scipy.stats import binomtest


@every_script
def test_scoring_the_runs_own_split_gives_its_results(root, name, tmp_path):
    data = shutil.copytree(root / RUNS[name][0], tmp_path / "moved")
    scores, rows = score(root / name, data, tmp_path / "last")
    assert scores == results(root / name)["test"] and len(rows) == scores["samples"]
    assert Image.open(tmp_path / "last/report.png").width == 1400
    if name == "regression":
        badness = [abs(float(row["truth"]) - float(row["prediction"])) for row in rows]
        assert all(float(row["truth"]) == pytest.approx(500 + 5 * int(row["row"])) for row in rows)
    else:
        badness = [-float(row["miou"]) if "miou" in row else row["truth"] != row["prediction"] for row in rows]
        assert len({row["path"] for row in rows}) == len(rows) and all(Image.open(row["path"]) for row in rows)
    assert badness == sorted(badness, reverse=True)


def test_the_best_weights_and_an_unfinished_run_are_scored(root, tmp_path):
    folder, photos = root / "fashion_mnist", root / "photos"
    by_step = {row["step"]: row["loss"] for row in logged(folder) if row.get("split") == "validation"}
    assert score(folder, photos / "val", tmp_path / "a", "--best")[0]["loss"] == by_step[results(folder)["best_step"]]
    stopped = rewind(folder, tmp_path / "stopped", step := checkpoint_steps(folder)[1])
    assert score(stopped, photos, tmp_path / "b", "--split validation")[0]["loss"] == by_step[step]
    assert "another --output" in refusal(score, folder, photos, folder)


def test_classes_go_by_name_and_a_wrong_label_comes_first(root, tmp_path):
    shutil.copytree(root / "photos/test/cat", tmp_path / "new/cat")
    shutil.copy(root / "photos/test/bee/0.png", tmp_path / "new/cat/really-a-bee.png")
    # With enough steps for BatchNorm's statistics to settle, or the answers follow the processor's rounding.
    flags = (
        "--model compact --image-size 16 --global-batch-size 18 --epochs 60 --score-period 60 --checkpoint-period 60"
    )
    train("cifar100", tmp_path / "run", flags, "--data", root / "photos")
    scores, rows = score(tmp_path / "run", tmp_path / "new", tmp_path / "out")
    assert scores["class_recall"] == {"=ant": None, "bee": None, "cat": 5 / 6}
    assert rows[0]["path"].endswith("really-a-bee.png") and (rows[0]["truth"], rows[0]["prediction"]) == ("cat", "bee")
    class_folders(tmp_path / "new", ["dog"])
    assert "no class dog" in refusal(score, root / "cifar100", tmp_path / "new", tmp_path / "out")


def test_a_hold_out_is_found_again_and_the_runs_layout_flags_bind_only_its_own_files(root, tmp_path):
    for index in range(10):
        save(tmp_path / f"flat/{index}.png", noise(index))
    (tmp_path / "key.csv").write_text("id,label\n" + "".join(f"{n},{['bee', 'cat'][n % 2]}\n" for n in range(10)))
    flags = "--max-steps 1 --labels", tmp_path / "key.csv", "--data", tmp_path / "flat"
    held_out = train("fashion_mnist", folder := tmp_path / "run", *flags)["validation"]
    assert score(folder, tmp_path / "flat", tmp_path / "a", "--split validation")[0] == held_out
    assert score(folder, tmp_path / "flat", tmp_path / "b")[0] == held_out
    assert score(folder, tmp_path / "flat", tmp_path / "b", "--split train")[0]["samples"] == 8
    shutil.copytree(tmp_path / "flat", tmp_path / "other/cat")  # the table would fit these names too
    save(tmp_path / "other/cat/0.png", noise(99))
    assert {row["truth"] for row in score(folder, tmp_path / "other", tmp_path / "c")[1]} == {"cat"}


@pytest.mark.slow
def test_scoring_on_three_processes(root, tmp_path):
    flags = root / "segmentation", "--data", root / "masks", "--output", tmp_path / "three"
    assert "rank 2 of 3" in run(launch_command(3, script_file("score"), *flags), tmp_path / "log")
    scores, rows = score(root / "segmentation", root / "masks", tmp_path / "one")
    assert read(tmp_path / "three/samples.csv") == rows
    assert json.loads((tmp_path / "three/scores.json").read_text())["class_iou"] == scores["class_iou"]


@every_script
def test_a_score_on_few_samples_has_its_interval(root, name):
    outcome = results(root / name)
    ((score, (low, high)),) = outcome["intervals"]["test"].items()
    assert low <= round(outcome["test"][score], 4) <= high and low < high
    if score == "accuracy":
        expected = binomtest(round(15 * outcome["test"][score]), 15).proportion_ci(method="wilson")
        assert (low, high) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[]",
        '{"architectures": []}',
        '{"format_version": 3, "options": {"script": "cifar100"}, "task": "classification"}',
    ],
)
def test_a_damaged_or_foreign_folder_names_its_file(tmp_path, content):
    (tmp_path / "model.json").write_text(content)
    assert "model.json is damaged" in refusal(predict, tmp_path, tmp_path, tmp_path / "out.csv")


def test_a_run_with_sync_batchnorm_is_scored_on_a_cpu(root, tmp_path):
    card = shutil.copytree(root / "cifar100", tmp_path / "run") / "model.json"
    assert '"sync_batchnorm": false' in card.read_text()
    card.write_text(card.read_text().replace('"sync_batchnorm": false', '"sync_batchnorm": true'))
    assert score(card.parent, root / "photos", tmp_path / "out")[0] == results(card.parent)["test"]
