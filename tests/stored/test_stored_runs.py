"""Runs that a release stored still predict and resume. Each release itself, taken from git, stores them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, checkpoint_steps, logged, predict, refusal, results, rewind, run, script, weight_gap, words
from make_runs import EARLY_RUNS, FORMAT_5_RUNS, LABELLED, LATER_RUNS, RUNS
from PIL import Image
from safetensors.torch import load_file

import common.data.tables.reader  # noqa: F401
from common.data import hold_out, load_images

RELEASES = "68a976f", "7c92e79", "0f344a8", "1cfced6", "70eaa4a", "7781462"
QUICK = {("68a976f", "table"), ("7c92e79", "grey"), ("0f344a8", "masks"), ("1cfced6", "three_lines")}
QUICK |= {("70eaa4a", "trend"), ("70eaa4a", "with_variables"), ("7781462", "forecast")}
ROUNDING = {"photos": 1e-2, "masks": 1e-2}  # Adam and Muon amplify the older releases' other order of sums


def cases(releases, names):
    pairs = [(release, name) for release in releases for name in names]
    return [pytest.param(*pair, marks=() if pair in QUICK else pytest.mark.slow) for pair in pairs]


def stored_run(release, name, tmp_path, monkeypatch):
    archive = subprocess.run(["git", "archive", release, "common", "scripts"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the git history")
    (code := tmp_path / "code").mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=code, check=True)
    (code / "scripts").rename(code / "common/scripts")
    monkeypatch.chdir(tmp_path)
    environment = os.environ | {"PYTHONPATH": f"{code}:{ROOT / 'tests'}"}
    run([sys.executable, ROOT / "tests/stored/make_runs.py", code, name], tmp_path / "log", env=environment)
    (folder,) = Path("runs").iterdir()
    return folder, shutil.copytree(folder, tmp_path / "finished")


def replace(folder, unfinished):
    """Returns the step that it has saved."""
    shutil.rmtree(folder)
    unfinished.rename(folder)
    return checkpoint_steps(folder)[-1]


def distance(first, second):
    ours, theirs = (load_file(each / "model.safetensors") for each in (first, second))
    return torch.cat([(ours[name] - theirs[name]).flatten().double() for name in ours]).norm()


def contents(path):
    """Masks count by their values, since today's have a palette."""
    if path.is_file():
        return path.read_bytes()
    return {file.name: np.asarray(Image.open(file)).tolist() for file in path.glob("*.png")}


SHIPPED = cases(RELEASES[:4], EARLY_RUNS) + cases(RELEASES[1:4:2], LABELLED) + cases(RELEASES[4:5], LATER_RUNS)
SHIPPED += cases(RELEASES[5:], FORMAT_5_RUNS)


@pytest.mark.parametrize(("release", "name"), SHIPPED)
def test_a_shipped_scripts_run_predicts_and_resumes(release, name, tmp_path, monkeypatch, capsys):
    folder, finished = stored_run(release, name, tmp_path, monkeypatch)
    file, flags, source = RUNS[name]

    # Whatever a new run would decide, and however that changes.
    for function in "hold_out.draw", "tables.reader.fit_spec":
        monkeypatch.setattr(f"common.data.{function}", None)

    def repeat_the_command():
        script(file).main(script(file).parse_args(words(flags, "--output-dir", folder)))
        assert list(Path("runs").iterdir()) == [folder]

    predict(folder, Path(source), Path("again"))
    assert contents(Path("again")) == contents(Path("predicted"))
    repeat_the_command()
    assert results(folder) == results(finished) and "already finished" in capsys.readouterr().out

    rounding = ROUNDING.get(name, 1e-6)
    for is_converted in False, True:  # then from a checkpoint in today's format
        unfinished = rewind(folder, Path("rewound"), checkpoint_steps(folder)[-2]) if is_converted else "unfinished"
        step = replace(folder, Path(unfinished))
        if is_converted or release != RELEASES[0]:  # which wrote model.json only at its end
            predict(folder, Path(source), Path(f"unfinished-{is_converted}"))
        repeat_the_command()
        assert results(folder)["resumed_from_step"] == step and weight_gap(folder, finished) <= rounding
        # An untrained model may lie within the rounding too.
        assert distance(folder, finished) < 0.1 * distance(min(finished.glob("checkpoints/step-*")), finished)
        losses = [[row["loss"] for row in logged(each)] for each in (folder, finished)]
        assert losses[0] == pytest.approx(losses[1], rel=10 * rounding)
        assert contents(folder / "held_out.json") == contents(finished / "held_out.json")
    predict(folder, Path(source), Path("resumed"))
    assert [each.name for each in folder.glob("replaced-*")] == ["replaced-1-metrics.jsonl"], "only the torn log"


@pytest.mark.slow
def test_a_run_whose_lists_leave_its_rows_open_goes_on_with_no_others(tmp_path, monkeypatch):
    """Its hashes cover every image, as they do after --pretrained of a run that had trained on the rest."""
    folder, finished = stored_run("70eaa4a", "frames", tmp_path, monkeypatch)
    replace(folder, Path("unfinished"))
    file, flags, _ = RUNS["frames"]
    held_out = json.loads((folder / "held_out.json").read_text())
    data = load_images(script(file).parse_args(words(flags, "--val-fraction 0")), 3, 2)
    data.train.rows = np.flatnonzero(np.array(data.train.names()) != held_out[0])
    summary = json.loads((folder / "data.json").read_text())
    summary["splits"]["validation"] = 1
    summary["origins"]["validation"] += f", without {len(held_out) - 1} that the --pretrained run trained on"
    for name, content in ("trained_on", data.trained_on()), ("held_out", held_out[:1]), ("data", summary):
        (folder / f"{name}.json").write_text(json.dumps(content))

    def repeat_the_command():
        script(file).main(script(file).parse_args(words(flags, "--output-dir", folder)))

    names = hold_out.file_names(data.train.arrays)
    monkeypatch.setattr(hold_out, "by_units", lambda *_: np.arange(len(names)) < len(held_out))
    assert "the hold-out is another" in refusal(repeat_the_command)
    monkeypatch.setattr(hold_out, "by_units", lambda *_: np.isin(names, held_out))  # the rule happens to be the run's
    repeat_the_command()
    assert weight_gap(folder, finished) <= 1e-6


PORTS = cases(RELEASES[2:], ["three_lines", "template"]) + cases(RELEASES[4:], ["with_variables"])


@pytest.mark.parametrize(("release", "name"), PORTS)
def test_a_three_line_ports_run_resumes(release, name, tmp_path, monkeypatch):
    folder, finished = stored_run(release, name, tmp_path, monkeypatch)
    commands = {"template": [ROOT / "scripts/template.py", "--epochs", "2"]}
    command = [sys.executable, *commands.get(name, [ROOT / f"tests/stored/{name}.py"])]
    if name == "template":
        command += ["--output-dir", folder]
        assert "already finished" in run(command, tmp_path / "log")
    else:  # these name no folder
        monkeypatch.setenv("DDP_RECIPES_CONTINUE", str(folder))
    step = replace(folder, Path("unfinished"))
    assert "Warning" not in run(command, tmp_path / "log")
    assert results(folder)["resumed_from_step"] == step and list(Path("runs").iterdir()) == [folder]
    for file in "model.safetensors", "metrics.jsonl":
        assert contents(folder / file) == contents(finished / file)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMAT_5_RUNS)
def test_a_copy_of_a_released_script_trains_as_todays_and_as_it_did_where_no_default_has_changed(
    name, tmp_path, monkeypatch
):
    _, finished = stored_run(RELEASES[-1], name, tmp_path, monkeypatch)
    file, flags, _ = RUNS[name]
    copy, todays = Path("copy"), Path("todays")
    for folder, scripts in (copy, tmp_path / "code/common/scripts"), (todays, ROOT / "scripts"):
        run([sys.executable, *words(scripts / f"{file}.py", flags, "--output-dir", folder)], tmp_path / "log")
    if name == "forecast":  # its network's time now stops
        for folder in copy, todays:
            assert results(folder)["validation"]["r2"] == pytest.approx(results(finished)["validation"]["r2"], abs=0.02)
        return
    assert contents(copy / "model.safetensors") == contents(todays / "model.safetensors")
    has_same_rows = contents(copy / "held_out.json") == contents(finished / "held_out.json")
    assert has_same_rows == (name not in ("frames", "stretched", "fold"))
    if "--pretrained" in flags:  # today's solver may round the fitted head's last bit otherwise
        assert weight_gap(copy, finished) <= 1e-6
        return
    assert (contents(copy / "model.safetensors") == contents(finished / "model.safetensors")) == has_same_rows
