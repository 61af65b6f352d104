"""What the releases offered still works. Each release itself, taken from git, says what that was."""

import importlib
import json
import os
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import three_lines
import torch
from helpers import ROOT, checkpoint_steps, logged, parse, predict, results, rewind, run, train, weight_gap, words
from release_job import RUNS, SINCE_THE_SECOND, SINCE_THE_THIRD, arguments
from safetensors.torch import load_file

FIRST = pytest.param("68a976f", marks=pytest.mark.slow)
SECOND = pytest.param("7c92e79", marks=pytest.mark.slow)
THIRD = "0f344a8"
# These had no underscore, but extend or take the core's private classes, so no program could use them.
ON_PRIVATE_CLASSES = "common.run:parts", "common.run:VisibleUpdates", "common.run:AdaptedRun"
second_only = pytest.mark.parametrize("released", [SECOND], indirect=True)
third_only = pytest.mark.parametrize("released", [THIRD], indirect=True)
since_the_second = pytest.mark.parametrize("released", [SECOND, THIRD], indirect=True)
every_run = pytest.mark.parametrize("name", RUNS)


@pytest.fixture(scope="module", params=[FIRST, SECOND, THIRD])
def released(request, tmp_path_factory):
    if (folder := tmp_path_factory.getbasetemp() / request.param).exists():
        return folder
    folder.mkdir()
    archive = subprocess.run(["git", "archive", request.param, "common", "scripts"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the git history")
    (code := folder / "code").mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=code, check=True)
    (code / "scripts").rename(code / "common/scripts")
    environment = os.environ | {"PYTHONPATH": f"{code}:{ROOT / 'tests'}"}
    run([sys.executable, ROOT / "tests/released/release_job.py", code], folder / "log", cwd=folder, env=environment)
    return folder


@pytest.fixture(autouse=True)
def beside_the_data(released, monkeypatch):
    monkeypatch.chdir(released)


@pytest.fixture
def copied(released, monkeypatch):
    """Imports the release's scripts as a user's copies, which run on today's `common`."""
    monkeypatch.syspath_prepend(folder := released / "code/common/scripts")
    yield importlib.import_module
    for file in folder.glob("*.py"):
        sys.modules.pop(file.stem, None)


def rounding(name, age):
    """A copied script keeps its bytes. Today's take a mean where those scale a sum, and Adam and Muon amplify that."""
    return 0 if age == "released" else {"photos": 1e-2, "masks": 1e-2}.get(name, 1e-6)


def assert_same_training(folder, stored, most):
    """An untrained model may lie within `most` too, so the gap must also be small beside what training changed."""

    def distance(first, second):
        ours, theirs = (load_file(each / "model.safetensors") for each in (first, second))
        return torch.cat([(ours[name] - theirs[name]).flatten().double() for name in ours]).norm()

    assert weight_gap(folder, stored) <= most
    assert distance(folder, stored) < 0.1 * distance(min(stored.glob("checkpoints/step-*")), stored)


def contents(path):
    return path.read_bytes() if path.is_file() else {file.name: file.read_bytes() for file in path.iterdir()}


def test_every_public_name_takes_its_arguments():
    interface = json.loads(Path("release.json").read_text())["interface"]
    assert len(interface) > 200
    for name, before in interface.items():
        if name.startswith(ON_PRIVATE_CLASSES):
            continue
        found = pkgutil.resolve_name(name)
        if before is not None:
            old_names = [name for name, *_ in before]
            now = [each for each in arguments(found) if each[0] in old_names or each[1:] != ["KEYWORD_ONLY", True]]
            assert [each[:2] for each in now[: len(before)]] == [each[:2] for each in before], name
            optional = [each[2] for each in before] + [True] * len(now)
            assert all(has or not needs or "VAR" in kind for (_, kind, has), needs in zip(now, optional)), name


def test_default_folders_stay_the_same(copied):
    folders = json.loads(Path("release.json").read_text())["folders"]
    assert [parse(name, flags).output_dir for name, flags, _ in folders] == [folder for *_, folder in folders]
    assert [copied(name).parse_args(words(flags)).output_dir for name, flags, _ in folders] == [f for *_, f in folders]


@every_run
@pytest.mark.parametrize("age", ["released", "today's"])
def test_a_stored_run_resumes_to_the_same_end(name, age, copied, tmp_path):
    stored, (script, flags, _) = Path("runs", name), RUNS[name]
    script = copied(script) if age == "released" else script
    step = checkpoint_steps(stored)[0]
    assert train(script, rewind(stored, tmp_path / "run", step), flags)["resumed_from_step"] == step
    assert_same_training(tmp_path / "run", stored, rounding(name, age))
    assert [row["loss"] for row in logged(tmp_path / "run")] == pytest.approx(
        [row["loss"] for row in logged(stored)], rel=1e-6 + 10 * rounding(name, age)
    )
    # Once more, from a checkpoint in today's format.
    train(script, rewind(tmp_path / "run", tmp_path / "again", 2 * step), flags)
    assert weight_gap(tmp_path / "again", tmp_path / "run") == 0 and logged(tmp_path / "again") == logged(
        tmp_path / "run"
    )


@every_run
def test_a_stored_run_is_finished_and_predicts_the_same(name, tmp_path, capsys):
    script, flags, source = RUNS[name]
    folder = shutil.copytree(Path("runs", name), tmp_path / "run")
    assert train(script, folder, flags) == results(Path("runs", name)) and "already finished" in capsys.readouterr().out
    predict(folder, Path(source), tmp_path / "out")
    assert contents(tmp_path / "out") == contents(Path("predicted", name))


@pytest.mark.parametrize("name", ["photos", "grey", "masks", "table"])
@pytest.mark.parametrize("age", ["released", "today's"])
def test_the_scripts_give_the_released_weights(name, age, copied, tmp_path):
    script, flags, _ = RUNS[name]
    outcome = train(copied(script) if age == "released" else script, tmp_path, flags)
    assert outcome["steps"] == results(Path("runs", name))["steps"]
    assert_same_training(tmp_path, Path("runs", name), rounding(name, age))


@second_only
@pytest.mark.parametrize("name", SINCE_THE_SECOND)
def test_a_bitwise_run_of_a_copied_script_survives_the_upgrade(name, copied, tmp_path):
    stored, (script, flags, _) = Path("runs", name), SINCE_THE_SECOND[name]
    train(copied(script), tmp_path / "fresh", flags)
    assert train(copied(script), rewind(stored, tmp_path / "resumed", 3), flags)["resumed_from_step"] == 3
    for folder in tmp_path / "fresh", tmp_path / "resumed":
        assert contents(folder / "model.safetensors") == contents(stored / "model.safetensors")


@third_only
@pytest.mark.parametrize("name", SINCE_THE_THIRD)
@pytest.mark.parametrize("age", ["released", "today's"])
def test_bitwise_keeps_its_bytes_scores_and_files(name, age, copied, tmp_path):
    stored, (script, flags, _) = Path("runs", name), SINCE_THE_THIRD[name]
    script = copied(script) if age == "released" else script
    train(script, tmp_path / "fresh", flags)
    assert train(script, rewind(stored, tmp_path / "resumed", 3), flags)["resumed_from_step"] == 3
    for folder in tmp_path / "fresh", tmp_path / "resumed":
        assert contents(folder / "model.safetensors") == contents(stored / "model.safetensors")
        assert {each.name for each in folder.iterdir()} == {each.name for each in stored.iterdir()}
        assert results(folder).keys() >= results(stored).keys()
        for name in "best_step", "intervals", "data_digest", "schedule_steps":
            assert results(folder).get(name) == results(stored).get(name)
        for row, expected in zip(logged(folder), logged(stored), strict=True):
            assert row | {"loss": pytest.approx(row["loss"], rel=1e-12)} == expected


@third_only
def test_a_three_line_script_keeps_its_bytes_and_resumes_within_an_epoch(tmp_path):
    three_lines.main(tmp_path / "fresh")
    three_lines.main(shutil.copytree("runs/three-lines-killed", tmp_path / "resumed"))
    assert results(tmp_path / "resumed")["resumed_from_step"] == 8
    for folder in tmp_path / "fresh", tmp_path / "resumed":
        for name in "model.safetensors", "metrics.jsonl":
            assert contents(folder / name) == contents(Path("runs/three-lines", name))


@third_only
@pytest.mark.parametrize("age", ["released", "today's"])
def test_the_template_finds_its_run_and_gives_its_weights(age, copied, edited, tmp_path, monkeypatch, capsys):
    template = copied("template") if age == "released" else edited(ROOT / "scripts/template.py")
    (stored,) = Path("runs").glob("template-*")
    monkeypatch.setattr(sys, "argv", ["template.py"])
    template.main(template.parse_args(["--epochs", "1"]))
    assert f"{stored} has already finished" in capsys.readouterr().out
    train(template, tmp_path / "fresh", "--epochs 1")
    assert weight_gap(tmp_path / "fresh", stored) < 1e-5  # the launch chooses the threads


@third_only
@pytest.mark.slow
def test_a_copied_verify_script_runs(tmp_path):
    scripts = Path("code/common/scripts").resolve()
    command = [sys.executable, scripts / "verify.py", scripts / "template.py", "--epochs", "2"]
    assert run(command, tmp_path / "log", cwd=tmp_path).count("holds") == 2


@pytest.mark.parametrize("name", ["photos", "masks", "codes"])
def test_a_copied_predict_script_gives_the_same(name, copied, tmp_path):
    module = copied("predict")
    module.main(module.parse_args(words(Path("runs", name), RUNS[name][2], "--output", tmp_path / "out")))
    assert contents(tmp_path / "out") == contents(Path("predicted", name))


@since_the_second
@pytest.mark.parametrize(("name", "data"), [("photos", "photos"), ("masks", "masks"), ("codes", "table.csv")])
def test_a_copied_score_script_gives_the_runs_scores(name, data, copied, tmp_path):
    module = copied("score")
    module.main(module.parse_args(words(Path("runs", name), "--data", data, "--split validation --output", tmp_path)))
    assert json.loads((tmp_path / "scores.json").read_text()) == results(Path("runs", name))["validation"]


@since_the_second
def test_the_other_copied_tools_run(copied, tmp_path, capsys):
    commands = {
        "export": words("runs/table --output", tmp_path / "table.onnx"),
        "predict": words(
            "runs/masks masks/images/0.png --longest-side 9 --output", tmp_path, "--overlays", tmp_path / "a"
        ),
        "doctor": words("--output-dir", tmp_path),
    }
    for name, flags in commands.items():
        copied(name).main(copied(name).parse_args(flags))
    assert (tmp_path / "table.onnx").exists() and (tmp_path / "a/0.png").exists()
    assert "No faults found" in capsys.readouterr().out


@since_the_second
def test_a_copied_script_may_use_the_installed_scripts_evaluate(copied, monkeypatch, tmp_path):
    name, flags, _ = RUNS["masks"]
    monkeypatch.setattr(copied(name), "evaluate", importlib.import_module(f"common.scripts.{name}").evaluate)
    assert train(copied(name), tmp_path, flags)["validation"] == results(Path("runs/masks"))["validation"]
