"""A run replaces no file that it did not write, keeps secrets out of its own, and saves beside training."""

import argparse
import collections
import errno
import json
import os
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
from common.accelerator.record import secrets
from common.accelerator.saving import checkpoint

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")
RUN = Path("run")


def make(**options):
    return Accelerator(run_dir=RUN, config={}, **options)


@pytest.mark.parametrize("name", ["best.safetensors", "metrics.jsonl", "model.json", "run.json", "report.png"])
def test_a_folder_in_use_stops_the_run_unless_it_may_overwrite(name):
    RUN.mkdir()
    (RUN / name).write_text("mine")
    assert name in refusal(fit, make(), mlp()) and (RUN / name).read_text() == "mine"
    fit(make(overwrite=True), mlp())
    assert results(RUN)["steps"] == 12


def test_what_the_script_writes_into_the_folder_is_kept():
    def write(*_):
        for name in "checkpoints/final/mine.pt", "results.json", "report.png":
            (RUN / name).parent.mkdir(parents=True, exist_ok=True)
            (RUN / name).write_text(name)

    fit(make(), mlp(), opening=write)
    kept = {path.read_text() for path in [*RUN.glob("replaced-*"), RUN / "checkpoints/final/mine.pt"]}
    assert kept == {"checkpoints/final/mine.pt", "results.json", "report.png"}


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
    monkeypatch.setattr("common.accelerator.record.folder.BRIEF_SECONDS", 0)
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


KEY = "Zx81kQ0pLm27"


@pytest.mark.parametrize(
    "value",
    [
        *({name: KEY} for name in "db_pass pwd comet_key hf_token_write clientSecret".split()),
        {"api_keys": [KEY, KEY]},
        ["--api-keys", KEY, KEY, "--lr", "1"],
        {"url": f"https://{KEY}@host/x"},
        {"url": f"pg://me:{KEY}/a@{KEY}@host/db"},
        {"url": f"https://host/x?X-Amz-Signature={KEY}&sig={KEY}"},
        {"header": f"Authorization: Bearer {KEY}"},
        {"extra": json.dumps({"nested": {"api_key": KEY}})},
        {"extra": str(collections.UserDict(api_key=KEY))},
        {"extra": argparse.Namespace(inner={"password": KEY})},
        {"note": "hf_" + KEY * 3},
    ],
)
def test_a_secret_is_known_by_its_name_or_its_look(value):
    assert KEY not in str(secrets.hidden(value)) and secrets.hidden(secrets.hidden(value)) == secrets.hidden(value)
    assert secrets.blanked(secrets.hidden(value)) == secrets.blanked(value)


def test_what_shapes_a_run_is_no_secret():
    config = {"max_tokens": 5, "token_type": "bpe", "sort_key": "len", "first_pass": "greedy", "keys": ["a", "b"]}
    config |= {"url": "hf://datasets/me/set@v2", "port": "http://host:80/a@b", "key_file": "keys/2024.pem"}
    assert secrets.hidden(config) == config


@pytest.mark.parametrize(
    "line",
    ['HF_TOKEN = "{}"', 'environ["API_KEY"] = "{}"', 'login(token="{}")', 'getenv("DB_PASS", "{}")', 'KEYS = ["{}"]'],
)
def test_a_copy_of_the_source_has_no_secret_and_is_still_python(line):
    source = f"{line.format(KEY)}\ntoken = tokens[0]\n"
    copy = secrets.hidden_in_source(source.encode(), set()).decode()
    assert KEY not in copy and copy.endswith("token = tokens[0]\n") and compile(copy, "copy", "exec")
