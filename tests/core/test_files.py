"""A run replaces no file that it did not write, and saves beside training."""

import errno
import json
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from habits import fit, mlp, table
from helpers import checkpoint_steps, logged, refusal, results
from safetensors import safe_open
from torch.utils.data import DataLoader

from common import Accelerator
from common.accelerator.saving import checkpoint

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")
RUN = Path("run")


def make(**options):
    return Accelerator(run_dir=RUN, config={}, **options)


@pytest.mark.parametrize("name", ["best.safetensors", "metrics.jsonl", "model.json", "run.json", "report.png"])
def test_a_folder_in_other_use_stops_the_run_or_keeps_its_files_under_other_names(name):
    RUN.mkdir()
    (RUN / name).write_text("mine")
    assert name in refusal(fit, make(), mlp()) and (RUN / name).read_text() == "mine"
    fit(make(overwrite=True), mlp())
    assert results(RUN)["steps"] == 12 and "mine" in texts()


NAMES = """model.safetensors best.safetensors unfinished.safetensors model.json results.json run.json metrics.jsonl
report.png held_out.json checkpoints/final/mine.pt checkpoints/.best-of-mine checkpoints/step-00000004/progress.json
.partial-notes""".split()


def texts():
    return {path.read_text(errors="ignore") for path in RUN.rglob("*") if path.is_file()}


def write_every_name():
    for name in NAMES:
        (RUN / name).parent.mkdir(parents=True, exist_ok=True)
        (RUN / name).write_text(json.dumps({"mine": name, "step": 1}) + "\n")
    return {(RUN / name).read_text() for name in NAMES}


def scored(at_step_10=None, seed=0, **options):
    accelerator, net = make(best="max:score", keep_checkpoints=2, **options), mlp()
    accelerator.describe(files={"held_out.json": [seed]})
    torch.manual_seed(seed)
    net[0].reset_parameters()

    def after_step():
        accelerator.log({"score": float(accelerator.updates)})
        if accelerator.updates == 10 and at_step_10:
            at_step_10()

    fit(accelerator, net, after_step=after_step)
    assert json.loads((RUN / "held_out.json").read_text()) == [seed] and logged(RUN)[-1]["step"] == 12
    return results(RUN)


def die():
    raise InterruptedError


def test_what_the_script_writes_under_any_name_is_kept_and_the_log_stays_whole():
    written = set()
    scored(lambda: written.update(write_every_name()))
    assert written <= texts() and [row["score"] for row in logged(RUN) if "score" in row] == list(range(1, 13))


@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"overwrite": True, "seed": 1}])
def test_files_that_come_after_a_crash_are_kept_and_cost_the_same_run_no_checkpoint(options):
    with pytest.raises(InterruptedError):
        scored(die)
    written = write_every_name()
    assert scored(**options)["resumed_from_step"] == (0 if "seed" in options else 8)
    assert written <= texts() and not any("mine" in row for row in logged(RUN))


def test_a_run_sets_none_of_its_own_files_aside():
    with pytest.raises(InterruptedError):
        scored(die)
    scored()
    scored(seed=1, overwrite=True)
    assert not [path for path in RUN.rglob("*") if path.name.startswith(("replaced", "damaged"))]


@pytest.mark.parametrize("content", ["", '{"format_version": 99}'])
def test_overwrite_takes_no_run_that_it_cannot_read_for_another(content):
    with pytest.raises(InterruptedError):
        scored(die)
    for manifest in RUN.glob("checkpoints/*/manifest.json"):
        manifest.write_text(content)
    assert ("version 99" if content else "is damaged") in refusal(lambda: scored(overwrite=True))
    assert checkpoint_steps(RUN) == [4, 8] and (RUN / "best.safetensors").exists()


def test_weights_are_kept_once_nothing_tells_whose_they_are():
    scored()
    weights = (RUN / "model.safetensors").read_bytes()
    shutil.rmtree(RUN / "checkpoints")
    (RUN / "results.json").unlink()
    scored(seed=1)
    assert (RUN / "replaced-1-model.safetensors").read_bytes() == weights


def improving(epochs, stop_at=None, split="validation", best="max:score"):
    accelerator, net, steps = make(best=best, keep_checkpoints=1), mlp(), 0
    model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters()), DataLoader(table(32), 8))
    for epoch in accelerator.epochs(loader, epochs):
        for x, _ in loader:
            accelerator.backward(model(x).mean())
            optimizer.step()
            steps += 1
        accelerator.log({"score": float(epoch)}, split=split)
        if epoch == stop_at:
            raise InterruptedError
    accelerator.end_training()
    accelerator.log({"score": 7.0}, split="test")
    return steps, int(safe_open(RUN / "best.safetensors", "pt").metadata()["step"])


def test_a_finished_result_keeps_its_state_and_best_weights_through_an_unfinished_extension():
    assert improving(2) == (8, 8)
    with pytest.raises(InterruptedError):
        improving(10, stop_at=6)
    assert improving(2) == (8, 8)
    assert improving(6) == (24, 24) and [path.name for path in RUN.glob("checkpoints/*")] == ["step-00000024"]


def test_val_counts_as_validation_and_a_late_score_reaches_the_files_once():
    assert improving(2, split="val") == improving(2, split="val") == (8, 8)
    assert (results(RUN)["validation"], results(RUN)["test"]) == ({"score": 1}, {"score": 7})
    assert [row.get("split") for row in logged(RUN)].count("test") == 1


def test_a_best_that_is_never_logged_fails_with_the_weights_kept():
    for _ in range(2):
        assert "Logged: score (validation)" in refusal(lambda: improving(1, best="max:scroe"))
    assert (RUN / "model.safetensors").exists()


def test_a_signal_during_the_last_checkpoint_is_obeyed(monkeypatch):
    publish = checkpoint.publish
    monkeypatch.setattr(
        checkpoint, "publish", lambda *a: (a[1] == 12 and os.kill(os.getpid(), signal.SIGTERM), publish(*a))
    )
    with pytest.raises(SystemExit, match="75"):
        fit(make(), mlp())
    assert checkpoint_steps(RUN)[-1] == 12


@pytest.mark.parametrize("fails", [False, True])
def test_training_goes_on_while_a_checkpoint_is_sealed(monkeypatch, fails):
    accelerator, trained_on, seal, seen = make(keep_checkpoints=1), threading.Event(), checkpoint.seal, []

    def slow_seal(folder):
        if json.loads((folder / "progress.json").read_text())["steps"] == 8:
            assert trained_on.wait(60)
            if fails:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        seal(folder)

    def after_step():
        if accelerator.updates == 10:
            seen.extend(checkpoint_steps(RUN))
            trained_on.set()

    monkeypatch.setattr(checkpoint, "seal", slow_seal)
    monkeypatch.setattr("common.accelerator.record.saver.BRIEF_SECONDS", 0)
    if fails:
        assert "No space left" in refusal(lambda: fit(accelerator, mlp(), after_step=after_step))
    else:
        fit(accelerator, mlp(), after_step=after_step)
    assert (seen, os.listdir(RUN / "checkpoints")) == ([4], ["step-00000004" if fails else "step-00000012"])


def test_nan_in_one_of_several_models_of_a_class_is_found():
    accelerator, others = make(), [mlp(), mlp()]
    accelerator.register_for_checkpointing(*others)
    spoil = lambda: others[0][0].bias.data.fill_(torch.nan)  # noqa: E731
    assert "0.bias (of model 2) is NaN" in refusal(lambda: fit(accelerator, mlp(), after_step=spoil))
