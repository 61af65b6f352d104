"""A resumed script, and a finished one that is run again, hold what an unbroken one would, with nothing handed over."""

import collections
import copy
import dataclasses
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from habits import mlp, table
from helpers import refusal, results, train
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader
from tqdm import tqdm

from common import Accelerator

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")
ticks = 0


class Killed(Exception):
    pass


@dataclasses.dataclass
class Entry:
    step: int
    loss: float


class Trainer:
    def __init__(self, folder, kill_at=None):
        self.accelerator = Accelerator(run_dir=folder, config={}, save_every=1)
        self.kill_at, self.net = kill_at, mlp()
        parts = self.net, SGD(self.net.parameters(), 0.1), DataLoader(table(32), 8)
        self.model, self.optimizer, self.loader = self.accelerator.prepare(*parts)
        self.entries, self.by_parity = [], collections.defaultdict(collections.Counter)

    def step(self, batch):
        if self.accelerator.updates == self.kill_at:
            raise Killed
        self.accelerator.backward(loss := self.model(batch[0]).square().mean())
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.entries.append(Entry(self.accelerator.updates, loss.item()))
        self.by_parity[len(self.entries) % 2]["steps"] += 1
        return loss.detach()

    def one_epoch(self, shadow):
        global ticks
        total, indices = torch.zeros(()), []
        for index, batch in enumerate(tqdm(self.loader, disable=True)):
            total += self.step(batch)
            indices.append(index)
            shadow[0].data.lerp_(self.net[0].weight.data, 0.1)
            ticks += 1
        return total.item(), indices

    def fit(self, patience=9):
        global ticks
        ticks = 0
        scheduler = lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        shadow, ema, best = [each.detach().clone() for each in self.net.parameters()], copy.deepcopy(self.net), None
        generators = np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0)
        history, recent, is_odd, counts = [], collections.deque(maxlen=2), False, np.zeros(3)
        data = torch.ones(3)
        previous = data[:2]
        for number, epoch in enumerate(self.accelerator.epochs(self.loader, 3)):
            is_odd = not is_odd
            history.append(row := [number, is_odd])
            outcome = self.one_epoch(shadow)
            row.append(outcome)
            scheduler.step()
            ema[0].bias.data += self.net[0].bias.data
            recent.append((generators[0].random(), generators[1].random(), torch.rand(1, generator=generators[2])))
            counts[epoch] += 1
            previous = previous + 1
            best = copy.deepcopy(self.net) if epoch == 0 else best
            last_path = Path(f"epoch-{epoch}")
            if epoch == patience:
                break
        history.append("after the loop")
        self.accelerator.end_training()
        weights = shadow[0], ema[0].bias, best[0].bias, self.net[0].bias
        lasting = history, recent, counts, data, previous, last_path, epoch, ticks, scheduler.get_last_lr()
        return repr([[each.tolist() for each in weights], lasting, self.entries, sorted(self.by_parity.items())])


@pytest.mark.parametrize("patience", [1, 9])
@pytest.mark.parametrize("kill_at", [2, 4, 7])
def test_every_kind_of_value_survives_a_kill_and_a_finished_run(kill_at, patience):
    unbroken = Trainer("whole").fit(patience)
    with pytest.raises(Killed):
        Trainer("run", kill_at).fit(patience)
    trainer = Trainer("run")
    assert trainer.fit(patience) == unbroken and results(Path("run"))["resumed_from_step"] == kill_at
    assert Trainer("run").fit(patience) == unbroken


def test_only_what_training_has_changed_and_still_needs_is_saved():
    trainer, untouched, touched = Trainer("run"), torch.ones(10**6), torch.ones(10**5)
    for _ in trainer.accelerator.epochs(trainer.loader, 1):
        for batch in trainer.loader:
            activations = untouched * trainer.step(batch)
            touched[1] = activations[0]
    trainer.accelerator.end_training()
    (saved,) = torch.load("run/checkpoints/step-00000004/optimizer.pt")["variables"]
    assert [len(each) for each in saved["tensors"]] == [10**5]


@pytest.mark.parametrize("name", ["cifar100", "fashion_mnist", "segmentation", "regression"])
def test_the_shipped_scripts_leave_no_batch_in_their_checkpoints(name):
    flags = (
        "--data synthetic --limit-train 8 --limit-eval 2 --global-batch-size 4 --epochs 1 --checkpoint-every-steps 1"
    )
    outcome = train(name, Path("run"), flags, "--model compact" * (name == "cifar100"))
    for file in Path("run").glob("checkpoints/*/optimizer.pt"):
        assert torch.load(file)["variables"][0]["tensors"] == []
    assert not outcome["has_variables"]


@pytest.mark.parametrize("changing", ["noise", "activation"])
def test_what_cannot_be_restored_stops_the_resume_before_it_trains(changing, monkeypatch, capsys):
    def script(kill_at=None):
        trainer, activation = Trainer("run", kill_at), torch.relu
        noise = itertools.cycle([1, 2, 3]) if changing == "noise" else [1]
        for _ in trainer.accelerator.epochs(trainer.loader, 3):
            for batch in trainer.loader:
                trainer.step([activation(batch[0]) * next(iter(noise))])
            activation = torch.tanh if changing == "activation" else activation
        trainer.accelerator.end_training()

    with pytest.raises(Killed):
        script(kill_at=6)
    assert f"\n  {changing} (in " in refusal(script)
    assert max(Path("run").glob("checkpoints/step-*")).name == "step-00000006"
    monkeypatch.setenv("DDP_RECIPES_CONTINUE", "run")
    script()
    assert results(Path("run"))["resumed_from_step"] == 6 and f"not restored: {changing}" in capsys.readouterr().err


def test_an_iterator_that_is_kept_across_epochs_is_refused_with_the_rewrite():
    trainer = Trainer("run")
    batches = (batch for _ in itertools.count() for batch in trainer.loader)

    def loop():
        for _ in trainer.accelerator.epochs(trainer.loader, 3):
            trainer.step(next(batches))

    assert "max_updates=steps" in refusal(loop)
