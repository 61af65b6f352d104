"""When a run is finished, which run it is, and what a resume restores or names. On one process."""

import dataclasses
import json
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from habits import fit, mlp, table
from helpers import checkpoint_steps, logged, refusal, results
from safetensors import safe_open
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader

from common import Accelerator

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")


class Killed(Exception):
    pass


def prepared(folder="run", rate=0.1, data=None, **options):
    accelerator, net = Accelerator(**{"run_dir": folder, "config": {}} | options), mlp()
    return accelerator, *accelerator.prepare(net, SGD(net.parameters(), rate), DataLoader(data or table(32), 8))


def step(accelerator, model, optimizer, batch, kill_at=None):
    if accelerator.updates == kill_at:
        raise Killed
    accelerator.backward(loss := F.cross_entropy(model(batch[0]), batch[1]))
    optimizer.step()
    optimizer.zero_grad()
    return loss


def trained(epochs=3, max_updates=None, kill_at=None, leave_at=None, **options):
    """It halves the learning rate in each epoch's closing code, which needs the body's last loss."""
    accelerator, model, optimizer, loader = prepared(**options)
    accelerator.register_for_checkpointing(held := {"losses": []})
    for _ in accelerator.epochs(loader, epochs, max_updates=max_updates):
        for batch in loader:
            loss = step(accelerator, model, optimizer, batch, kill_at)
            if accelerator.updates == leave_at:
                break
        if kill_at == "closing" and accelerator.updates == max_updates:
            raise Killed
        optimizer.param_groups[0]["lr"] /= 2
        held["losses"].append(loss.item())
        accelerator.log({"last": loss.item()})
        if accelerator.updates == leave_at:
            break
    accelerator.end_training()
    return accelerator.updates, held, optimizer.param_groups[0]["lr"], model[0].weight.tolist()


def test_end_training_under_an_exception_does_not_finish_the_run(tmp_path, capsys):
    accelerator, model, optimizer, loader = prepared()
    accelerator.register_for_checkpointing({"losses": []})
    with pytest.raises(Killed):
        try:
            for _ in accelerator.epochs(loader, 3):
                for batch in loader:
                    step(accelerator, model, optimizer, batch, kill_at=6)
        finally:
            accelerator.end_training()
    assert "not finished" in capsys.readouterr().err and not (tmp_path / "run/results.json").exists()
    assert trained()[0] == 12 and results(tmp_path / "run")["resumed_from_step"] == 4


def test_a_run_that_began_in_an_except_block_finishes(tmp_path):
    try:
        raise MemoryError
    except MemoryError:
        trained()
    assert results(tmp_path / "run")["steps"] == 12


def test_a_run_that_ended_early_says_so_and_goes_on_as_it_says(tmp_path, capsys):
    assert trained(leave_at=6) == trained(epochs=5)
    assert "ended early" in (said := capsys.readouterr().out) and "delete run/results.json" in said
    (tmp_path / "run/results.json").unlink()
    assert trained() == trained(folder="whole")


@pytest.mark.parametrize("leaves", [False, True])
@pytest.mark.parametrize("budget", [6, 8])
def test_max_updates_runs_the_closing_code_and_a_larger_one_extends_the_run(tmp_path, budget, leaves, capsys):
    first = trained(max_updates=budget, leave_at=leaves and budget)
    assert first[0] == budget and len(first[1]["losses"]) == 2
    assert trained(max_updates=budget) == first and "ended early" not in capsys.readouterr().out
    assert trained(max_updates=11) == trained(max_updates=11, folder="whole")
    assert logged(tmp_path / "run") == logged(tmp_path / "whole")
    assert results(tmp_path / "run")["resumed_from_step"] == (4 if leaves else budget)
    assert trained(epochs=4) == trained(epochs=4, folder="longer")


def test_a_kill_in_the_closing_code_after_max_updates_loses_nothing(tmp_path):
    with pytest.raises(Killed):
        trained(max_updates=6, kill_at="closing")
    assert trained(max_updates=6) == trained(max_updates=6, folder="whole")
    assert checkpoint_steps(tmp_path / "run") == [4, 6]


def test_a_key_that_may_change_is_recorded_and_keeps_the_default_folder(tmp_path):
    with pytest.raises(Killed):
        trained(4, kill_at=8, folder=None, config={"epochs": 4, "width": 8}, may_change=["epochs"])
    trained(3, folder=None, config={"epochs": 3, "width": 8}, may_change=["epochs"])
    (folder,) = (tmp_path / "runs").iterdir()
    assert results(folder)["options"]["epochs"] == 3 and results(folder)["resumed_from_step"] == 8
    message = refusal(lambda: trained(folder=folder, config={"epochs": 3, "width": 9}))
    assert "width is 9, but 8" in message and "may_change" in message


def test_another_learning_rate_and_other_samples_are_named():
    trained()
    assert "is 0.2, but 0.1" in refusal(lambda: trained(rate=0.2))
    assert "other samples" in refusal(lambda: trained(data=table(32, seed=1)))


def test_the_probe_leaves_the_data_set_as_it_is():
    reads = []

    class Counting(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    trained(1, data=Counting(*table(32).tensors))
    assert reads == list(range(32))


@dataclasses.dataclass
class Best:
    score: float = 0.0
    history: list = dataclasses.field(default_factory=list)


def test_registered_plain_data_is_restored_in_place():
    def script(kill_at=None):
        accelerator, model, optimizer, loader = prepared(save_every=1)
        best, space, counts = Best(), SimpleNamespace(steps=0), {"inner": {"steps": 0}}
        history, inner = best.history, counts["inner"]
        accelerator.register_for_checkpointing(best, space, counts)
        for epoch in accelerator.epochs(loader, 3):
            for batch in loader:
                step(accelerator, model, optimizer, batch, kill_at)
                space.steps += 1
                inner["steps"] += 1
            best.score = epoch
            history.append(epoch)
        accelerator.end_training()
        return best, space.steps, counts

    with pytest.raises(Killed):
        script(kill_at=7)
    assert script() == (Best(2, [0, 1, 2]), 12, {"inner": {"steps": 12}})


def test_one_process_may_leave_an_optimizer_unprepared(tmp_path):
    accelerator, scale = Accelerator(run_dir="run", config={}), torch.nn.Parameter(torch.ones(()))
    fit(accelerator, mlp(), loss=lambda model, x, y: scale * model(x).mean(), after_step=SGD([scale], 0.1).step)
    assert scale != 1 and results(tmp_path / "run")["steps"] == 12


def test_gradients_that_the_script_clears_take_no_room(tmp_path):
    accelerator, model, optimizer, loader = prepared()
    for _ in accelerator.epochs(loader, 1):
        for x, y in loader:
            optimizer.zero_grad()
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
    accelerator.end_training()
    assert torch.load(tmp_path / "run/checkpoints/step-00000004/optimizer.pt")["gradients"] == [None] * 4


def test_a_lambda_schedule_follows_a_longer_run_from_the_next_step(tmp_path):
    for epochs in 1, 2:
        accelerator, model, optimizer, loader = prepared(log_every=1)
        scheduler = accelerator.prepare(lr_scheduler.LambdaLR(optimizer, lambda done, n=epochs: 1 - done / (4 * n)))
        for _ in accelerator.epochs(loader, epochs):
            for batch in loader:
                step(accelerator, model, optimizer, batch)
                scheduler.step()
        accelerator.end_training()
    assert [row["lr"] for row in logged(tmp_path / "run")][4:] == pytest.approx([0.05, 0.0375, 0.025, 0.0125])


def test_splits_are_kept_apart_and_only_validation_picks_the_best(tmp_path):
    accelerator, model, optimizer, loader = prepared(best="max:score", micro_batch=2)
    for epoch in accelerator.epochs(loader, 3):
        for batch in loader:
            step(accelerator, model, optimizer, batch)
            for number in range(12):
                accelerator.log({f"constant {number}": 1.0})
        accelerator.log({"score": 5.0 + epoch})
        accelerator.log({"score": [1.0, 3.0, 2.0][epoch]}, split="validation")
        accelerator.log({"score": 9.0 + epoch}, split="test")
    accelerator.end_training()
    outcome = results(tmp_path / "run")
    assert [outcome[split]["score"] for split in ("scores", "validation", "test")] == [7, 2, 11]
    assert outcome["best_step"] == int(safe_open("run/best.safetensors", "pt").metadata()["step"]) == 8
    rows = [json.dumps(row) for row in logged(tmp_path / "run")]
    assert len(rows) == len(set(rows))


@pytest.mark.parametrize("split", ["code", "options", "data", "weights", "splits", "unseen"])
def test_a_split_of_any_name_keeps_its_scores_and_spoils_no_record(split, capsys):
    def script():
        accelerator = Accelerator(run_dir="run", config={})
        fit(accelerator, mlp(), opening=lambda epoch, _: accelerator.log({"score": epoch + 0.25}, split=split))
        accelerator.log({"late": 1.0}, split=split)
        return accelerator.already_finished

    assert not script() and f"{split:<5}  2.2500" in capsys.readouterr().out and script()
    outcome = results(Path("run"))
    assert outcome["splits"][split] == {"score": 2.25, "late": 1}
    assert (outcome.get(split) == outcome["splits"][split]) == (split == "unseen")


def test_loops_that_cannot_work_get_their_true_cause(capsys):
    accelerator, model, optimizer, loader = prepared("kept")
    for _ in accelerator.epochs(loader, 1):
        next(kept := iter(loader))
        assert "is still open" in refusal(lambda: [step(accelerator, model, optimizer, each) for each in loader])
    accelerator, model, optimizer, loader = prepared("ahead", gradient_accumulation_steps=2)
    for _ in accelerator.epochs(loader, 1):
        next(kept := iter(loader))
        assert "fetch them ahead" in refusal(next, kept)
    accelerator, model, optimizer, loader = prepared("freed", micro_batch=2)
    accelerator.free_memory()
    assert "free_memory" in refusal(accelerator.epochs, loader, 1)


SECRETS = {"hub_token": "hf_abcdef", "api-key": "k-123456", "db": {"password": 20241231, "url": "pg://me:hunter22@db"}}


@pytest.mark.parametrize("given_as", ["config", "arguments"])
def test_secrets_reach_no_file_or_message_and_may_change(tmp_path, monkeypatch, capsys, given_as):
    def launch(secrets, tokens=5):
        flags = ["--hub_token", secrets["hub_token"], f"--api-key={secrets['api-key']}", "--max_tokens", str(tokens)]
        monkeypatch.setattr(sys, "argv", ["mine.py", *flags, "--pad_token", "[PAD]"])
        config = secrets | {"max_tokens": tokens, "pad_token": "[PAD]"} if given_as == "config" else None
        trained(folder=tmp_path / "runs/mine", config=config, log_with="tensorboard")

    (tmp_path / "mine.py").write_text("DEFAULT = 'hf_abcdef'")
    launch(SECRETS)
    launch(SECRETS | {"hub_token": "hf_other"})
    message = refusal(launch, SECRETS, 6)
    said = "".join(capsys.readouterr()) + message
    written = b"".join(each.read_bytes() for each in tmp_path.glob("runs/**/*") if each.is_file()) + said.encode()
    assert "already finished" in said and "max_tokens" in message and b"[PAD]" in written
    supplied = [b"hf_abcdef", b"hf_other", b"k-123456", *[b"20241231", b"hunter22"] * (given_as == "config")]
    assert not any(each in written for each in supplied) and written.count(b"<secret>") >= len(supplied)


def test_importing_undoes_no_seed_and_seeds_the_rest():
    def drawn(seeding, imported):
        code = f"import random, numpy, torch; {seeding}; {imported}; "
        code += "print(random.random(), numpy.random.rand(), torch.rand(1).item())"
        return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)

    ours = "import common.accelerator.batches.randomness"
    seeded = drawn("random.seed(5); numpy.random.seed(6); torch.manual_seed(2**60)", ours)
    unseeded = drawn("pass", ours)
    for process, seeds in (seeded, (5, 6, 2**60)), (unseeded, (0, 0, 0)):
        expected = [random.Random(seeds[0]).random(), np.random.RandomState(seeds[1]).rand()]
        expected.append(torch.rand(1, generator=torch.Generator().manual_seed(seeds[2])).item())
        assert list(map(float, process.communicate()[0].split())) == expected
