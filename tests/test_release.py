"""What the last release offered still works. The release itself, taken from git, says what that was."""

import importlib.util
import json
import os
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers import ROOT, checkpoint_steps, logged, parse, predict, results, rewind, run, train, weight_gap, words
from release_job import COMMANDS, RUNS, arguments

RELEASE = "68a976f"
every_run = pytest.mark.parametrize("name", RUNS)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE, "common", "scripts"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the git history")
    (code := folder / "code").mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=code, check=True)
    (code / "scripts").rename(code / "common/scripts")
    environment = os.environ | {"PYTHONPATH": str(code)}
    run([sys.executable, ROOT / "tests/release_job.py", code], folder / "log", cwd=folder, env=environment)
    return folder


@pytest.fixture(autouse=True)
def beside_the_data(released, monkeypatch):
    monkeypatch.chdir(released)


def released_script(name):
    spec = importlib.util.spec_from_file_location(f"released_{name}", f"code/common/scripts/{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def contents(path):
    return path.read_bytes() if path.is_file() else {file.name: file.read_bytes() for file in path.iterdir()}


def test_every_public_name_takes_its_arguments():
    interface = json.loads(Path("release.json").read_text())["interface"]
    assert len(interface) > 200
    for name, before in interface.items():
        found = pkgutil.resolve_name(name)
        if before is not None:
            old_names = [name for name, *_ in before]
            now = [each for each in arguments(found) if each[0] in old_names or each[1:] != ["KEYWORD_ONLY", True]]
            assert [each[:2] for each in now[: len(before)]] == [each[:2] for each in before], name
            optional = [each[2] for each in before] + [True] * len(now)
            assert all(has or not needs or "VAR" in kind for (_, kind, has), needs in zip(now, optional)), name


def test_default_folders_stay_the_same():
    folders = json.loads(Path("release.json").read_text())["folders"]
    assert [parse(name, flags).output_dir for name, flags in COMMANDS] == folders


@every_run
def test_a_stored_run_resumes_to_the_same_end(name, tmp_path):
    stored, (script, flags, _) = Path("runs", name), RUNS[name]
    step = checkpoint_steps(stored)[0]
    assert train(script, rewind(stored, tmp_path / "run", step), flags)["resumed_from_step"] == step
    assert weight_gap(tmp_path / "run", stored) == 0
    assert [row["loss"] for row in logged(tmp_path / "run")] == pytest.approx([row["loss"] for row in logged(stored)])
    # Once more, from a checkpoint in today's format.
    train(script, rewind(tmp_path / "run", tmp_path / "again", 2 * step), flags)
    assert weight_gap(tmp_path / "again", stored) == 0 and logged(tmp_path / "again") == logged(tmp_path / "run")


@every_run
def test_a_stored_run_is_finished_and_predicts_the_same(name, tmp_path):
    script, flags, source = RUNS[name]
    with pytest.raises(SystemExit, match="^0$"):
        train(script, folder := shutil.copytree(Path("runs", name), tmp_path / "run"), flags)
    predict(folder, Path(source), tmp_path / "out")
    assert contents(tmp_path / "out") == contents(Path("predicted", name))


@pytest.mark.parametrize("name", ["photos", "grey", "masks", "table"])
@pytest.mark.parametrize("age", ["released", "today's"])
def test_the_scripts_give_the_released_weights(name, age, tmp_path):
    script, flags, _ = RUNS[name]
    if age == "released":
        module = released_script(script)
        with mock.patch("common.report.draw_report", return_value=b""):
            module.main(module.parse_args(words(flags, "--output-dir", tmp_path)))
    else:
        train(script, tmp_path, flags)
    assert results(tmp_path)["steps"] == results(Path("runs", name))["steps"]
    assert weight_gap(tmp_path, Path("runs", name)) == 0
