"""What happens to a run folder, on one process."""

import errno
import json
import os
import shutil
import sys
import zlib
from pathlib import Path

import pytest
import safetensors
import torch
from helpers import checkpoint_steps, logged, parse, predict, refusal, results, rewind, script, train, weight_gap
from made_data import class_folders
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from common import Accelerator, tools
from common.accelerator.processes import launch
from common.cli.compare import compare

FLAGS = "--global-batch-size 8 --limit-train 40 --limit-eval 20 --epochs 3 --optimizer adam --lr 0.05 --log-every 2"
FLAGS += " --val-fraction 0.1"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train("regression", folder, FLAGS)
    assert checkpoint_steps(folder) == [5, 10, 15]
    return folder


@pytest.fixture
def interrupted(finished, tmp_path):
    return rewind(finished, tmp_path / "run", 10)


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "progress.json", "manifest.json"])
@pytest.mark.parametrize("damage", ["empty", "flipped", "missing"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(finished, interrupted, name, damage, capsys):
    path = interrupted / "checkpoints/step-00000010" / name
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.unlink() if damage == "missing" else path.write_bytes(b"" if damage == "empty" else content)
    assert train("regression", interrupted, FLAGS)["resumed_from_step"] == 5
    assert "damaged checkpoint" in capsys.readouterr().err
    assert weight_gap(interrupted, finished) == 0 and logged(interrupted) == logged(finished)


def test_a_kill_after_the_last_checkpoint_only_repeats_the_evaluation(finished, tmp_path):
    folder = rewind(finished, tmp_path / "run", 15)
    assert train("regression", folder, FLAGS)["test"] == results(finished)["test"]
    assert logged(folder) == logged(finished)


def test_a_checkpoint_cannot_run_code(interrupted, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = interrupted / "checkpoints/step-00000010"
    torch.save(Payload(), folder / "optimizer.pt")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["crc32"]["optimizer.pt"] = zlib.crc32((folder / "optimizer.pt").read_bytes())
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert train("regression", interrupted, FLAGS)["resumed_from_step"] == 5
    assert not (tmp_path / "ran").exists()


def test_a_run_is_never_silently_restarted(interrupted):
    (interrupted / "checkpoints/step-00000010/manifest.json").write_text('{"format_version": 99}')
    assert "Upgrade" in refusal(train, "regression", interrupted, FLAGS)
    for manifest in interrupted.glob("checkpoints/*/manifest.json"):
        manifest.unlink()
    assert "every checkpoint" in refusal(train, "regression", interrupted, FLAGS)


def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_whole(finished, interrupted, monkeypatch):
    def fsync_fails_for_checkpoints(descriptor):
        if (interrupted / "checkpoints/.partial").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync_fails_for_checkpoints)
        message = refusal(train, "regression", interrupted, FLAGS, "--keep-checkpoints 1")
    assert "No space left" in message and str(interrupted) in message
    assert sorted(os.listdir(interrupted / "checkpoints")) == ["step-00000005", "step-00000010"]
    train("regression", interrupted, FLAGS)
    assert weight_gap(interrupted, finished) == 0


def test_pruning_deletes_only_what_we_wrote(interrupted):
    theirs = [
        interrupted / "checkpoints" / name for name in ("notes/a.txt", "step-00000001/a.txt", "step-00000005/a.txt")
    ]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    train("regression", interrupted, FLAGS, "--keep-checkpoints 1")
    assert checkpoint_steps(interrupted) == [1, 5, 15] and all(path.exists() for path in theirs)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--lr 0.5", "--lr is 0.5, but 0.05"), ("--seed 1", "--seed"), ("--model linear", "--model"),
        ("--global-batch-size 4", "global batch is 4, but 8"),
        ("--limit-train 39", "--limit-train"), ("--epochs 1", "has done 10 steps"),
    ],
)  # fmt: skip
def test_contradictions_are_named_and_change_nothing(interrupted, flags, named):
    before = snapshot(interrupted)
    assert named in refusal(train, "regression", interrupted, FLAGS, flags)
    assert snapshot(interrupted) == before


def test_data_may_move_but_not_change(tmp_path):
    train("fashion_mnist", tmp_path / "run", "--epochs 1 --data", class_folders(tmp_path / "here"))
    moved = shutil.move(tmp_path / "here", tmp_path / "there")
    assert train("fashion_mnist", tmp_path / "run", "--epochs 2 --data", moved)["resumed_from_step"] == 1
    shutil.copy(moved / "cat/0.png", moved / "cat/1.png")
    assert "other samples" in refusal(train, "fashion_mnist", tmp_path / "run", "--epochs 3 --data", moved)


def test_a_finished_run_says_so_and_changes_nothing(finished, capsys):
    before = snapshot(finished)
    train("regression", finished, FLAGS)
    assert "already finished" in capsys.readouterr().out and snapshot(finished) == before


@pytest.mark.parametrize("shorter", ["--epochs 2", "--max-steps 7"])
def test_a_longer_run_extends_a_shorter_one(finished, tmp_path, shorter):
    steps = train("regression", tmp_path, FLAGS, shorter)["steps"]
    assert train("regression", tmp_path, FLAGS)["resumed_from_step"] == steps
    assert weight_gap(tmp_path, finished) == 0


def test_dropout_resumes_exactly(tmp_path, monkeypatch):
    layers = torch.nn.Sequential
    monkeypatch.setattr(
        script("regression"), "build_model", lambda *_: layers(torch.nn.Dropout(), torch.nn.Linear(20, 1))
    )
    train("regression", tmp_path / "whole", FLAGS)
    train("regression", rewind(tmp_path / "whole", tmp_path / "resumed", 10), FLAGS)
    assert weight_gap(tmp_path / "whole", tmp_path / "resumed") == 0


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("--checkpoint-period 2", [10, 15]),
        ("--checkpoint-every-steps 4", [4, 5, 8, 10, 12, 15]),
        ("--checkpoint-minutes 0", [1, 2, 3, 5, 10, 15]),
    ],
)
def test_when_checkpoints_are_saved(tmp_path, flags, steps, monkeypatch):
    monkeypatch.setattr("common.accelerator.processes.rank_sync.SECONDS_APART", 1e6)
    train("regression", tmp_path, FLAGS, flags, "--keep-checkpoints 9")
    assert checkpoint_steps(tmp_path) == steps


def test_the_best_weights_are_those_of_the_best_validation_score(tmp_path):
    train("regression", tmp_path, FLAGS, "--lr 0.7 --epochs 7 --model linear")
    best = min((row for row in logged(tmp_path) if row.get("split") == "validation"), key=lambda row: row["rmse"])
    with safetensors.safe_open(tmp_path / "best.safetensors", "pt") as weights:
        assert int(weights.metadata()["step"]) == best["step"] < 35


def test_the_default_folder_follows_the_experiment(in_tmp_path_without_reports):
    def resumes(flags, first=""):
        shutil.rmtree("runs", ignore_errors=True)
        command = "--limit-train 32 --limit-eval 4 --epochs 3"
        script("regression").main(parse("regression", command, first))
        (folder,) = Path("runs").iterdir()
        rewind(folder.rename(Path("runs/finished")), folder, 4)
        script("regression").main(parse("regression", command, flags))
        assert len(list(Path("runs").glob("*/results.json"))) == 2
        return (folder / "results.json").exists() and results(folder)["resumed_from_step"] == 4

    assert all(
        map(resumes, ["", "--score-period 2", "--best-by min:mae", "--epochs 4 --checkpoint-period 2 --lr 0.001"])
    )
    assert not any(map(resumes, ["--lr 0.1", "--seed 1", "--schedule cosine", "--max-steps 1"]))
    assert not resumes("--schedule cosine --epochs 4", first="--schedule cosine")
    assert train("regression", Path(), "--limit-train 32 --limit-eval 4 --epochs 1")["steps"] == 2


def test_tensorboard_continues_across_a_resume(tmp_path):
    train("regression", tmp_path / "whole", FLAGS, "--log-with tensorboard")
    train("regression", folder := rewind(tmp_path / "whole", tmp_path / "resumed", 5), FLAGS, "--log-with tensorboard")
    events = EventAccumulator(str(folder / "logs/regression")).Reload()
    for split, name in ("train", "loss"), ("validation", "r2"):
        rows = [row for row in logged(folder) if row.get("split", "train") == split]
        found = events.Scalars(f"{split}/{name}")
        assert [event.step for event in found] == [row["step"] for row in rows]
        assert [event.value for event in found] == pytest.approx([row[name] for row in rows])


def test_a_missing_tracker_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "get_available_trackers", list)
    assert "pip install wandb" in refusal(train, "regression", tmp_path, "--log-with wandb")


def test_a_checkpoint_does_not_grow_with_the_log_and_outlives_it(finished, interrupted, capsys):
    first, last = ((finished / f"checkpoints/step-{n:08d}/progress.json").read_text().count("\n") for n in (5, 15))
    assert last <= first + 4  # the record of the best weights
    (interrupted / "metrics.jsonl").unlink()
    train("regression", interrupted, FLAGS)
    assert "has lost 8 of its rows" in capsys.readouterr().err and weight_gap(interrupted, finished) == 0


def test_missing_final_weights_are_written_again(finished, tmp_path):
    (shutil.copytree(finished, tmp_path / "run") / "model.safetensors").unlink()
    assert train("regression", tmp_path / "run", FLAGS)["test"] == results(finished)["test"]
    assert weight_gap(tmp_path / "run", finished) == 0


def test_a_finished_result_stays_until_its_extension_ends(finished, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(finished, tmp_path / "run")
    backward = Accelerator.backward
    monkeypatch.setattr(
        Accelerator, "backward", lambda self, x: backward(self, x) if self.updates < 21 else sys.exit(9)
    )
    with pytest.raises(SystemExit, match="9"):
        train("regression", folder, FLAGS, "--epochs 5")
    assert checkpoint_steps(folder)[-1] == 20 and results(folder) == results(finished)
    assert weight_gap(folder, finished) == 0
    assert "of step 15" in tools.read_weights(folder, best=False)[1]
    assert "newer weights exist" in capsys.readouterr().err
    compare([folder])
    assert "15 (unfinished: newer weights at 20)" in capsys.readouterr().out


def test_lost_best_weights_are_not_replaced_by_worse_ones(tmp_path, capsys):
    best = train("regression", tmp_path, FLAGS, "--best-by max:rmse")["best_step"]
    (tmp_path / "best.safetensors").unlink()
    assert train("regression", tmp_path, FLAGS, "--best-by max:rmse --epochs 4")["best_step"] == best == 5
    assert not (tmp_path / "best.safetensors").exists() and "(step 5) is lost" in capsys.readouterr().err


def test_a_run_ends_without_its_cache_and_a_stopped_one_predicts(tmp_path, monkeypatch):
    monkeypatch.setenv("DDP_RECIPES_CACHE", str(tmp_path / "cache"))
    module, photos = script("fashion_mnist"), class_folders(tmp_path / "photos", each=5)
    build = module.build_model
    monkeypatch.setattr(module, "build_model", lambda *a: shutil.rmtree(tmp_path / "cache", True) or build(*a))
    train("fashion_mnist", tmp_path / "run", "--epochs 2 --data", photos)
    assert len(json.loads((tmp_path / "run/held_out.json").read_text())) == 2
    for folder in tmp_path / "run", rewind(tmp_path / "run", tmp_path / "stopped", 2):
        predict(folder, photos, folder / "last.csv")
        predict(folder, photos, folder / "best.csv", "--best")
    assert all(
        (tmp_path / "run" / n).read_text() == (tmp_path / "stopped" / n).read_text() for n in ("last.csv", "best.csv")
    )


def test_bitwise_keeps_its_passes_and_needs_them_named(tmp_path, capsys):
    train("regression", tmp_path, FLAGS, flags := "--bitwise --global-batch-size 8 --batch-size 3")
    assert "passes of 4, but on, with passes of 3" in refusal(
        train, "regression", tmp_path, FLAGS, flags, "--batch-size 4"
    )
    with pytest.raises(SystemExit):
        parse("fashion_mnist", "--bitwise")
    assert "needs both" in capsys.readouterr().err


def test_mlflow_gets_the_options_and_continues_its_run(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for epochs in 2, 3:
        train("regression", tmp_path / "run", FLAGS, "--log-with mlflow --epochs", epochs)
    (tracked,) = mlflow.search_runs(experiment_names=["regression"], output_format="list")
    assert tracked.data.params["lr"] == "0.05"
    history = mlflow.MlflowClient().get_metric_history(tracked.info.run_id, "validation/r2")
    assert {point.step for point in history} == {5, 10, 15}


@pytest.mark.parametrize("change", ["flipped", "truncated"])
def test_changed_weights_are_noticed_and_rewritten_beside_a_copy(finished, tmp_path, change, capsys):
    path = shutil.copytree(finished, tmp_path / "run") / "model.safetensors"
    content = path.read_bytes()
    path.write_bytes(changed := content[:-1] + bytes([content[-1] ^ 1]) * (change == "flipped"))
    if change == "flipped":
        assert "fails its checksum" in refusal(tools.read_weights, path.parent, False)
    else:
        assert "Run the training command again" in refusal(tools.read_weights, path.parent, False)
    train("regression", path.parent, FLAGS)
    assert path.read_bytes() == content and results(path.parent) == results(finished)
    assert [copy.read_bytes() for copy in path.parent.glob("replaced-*")] == [changed]


def test_changed_best_weights_are_noticed(finished, tmp_path, capsys):
    path = shutil.copytree(finished, tmp_path / "run") / "best.safetensors"
    assert f"step {results(finished)['best_step']}" in tools.read_weights(path.parent, best=True)[1]
    path.write_bytes((content := path.read_bytes())[:-1] + bytes([content[-1] ^ 1]))
    assert "fails its checksum" in refusal(tools.read_weights, path.parent, True)


def test_what_only_concerns_scoring_may_change_on_a_resume(finished, interrupted):
    assert train("regression", interrupted, FLAGS, "--score-period 2 --best-by max:rmse --workers 1")["best_step"] == 15
    assert weight_gap(interrupted, finished) == 0


def test_mlflow_starts_another_run_where_its_store_has_changed(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for epochs in 2, 3:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / f"store-{epochs}").as_uri())
        outcome = train("regression", tmp_path / "run", FLAGS, "--log-with mlflow --epochs", epochs)
    assert outcome["resumed_from_step"] == 10 and "starts another" in capsys.readouterr().err
