"""A resumed script, and a finished one that is run again, hold what an unbroken one would, with nothing handed over."""

import collections
import copy
import csv
import dataclasses
import datetime
import enum
import functools
import gc
import itertools
import logging
import random
import re
import runpy
import sys
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from habits import a_launch, mlp, table
from helpers import refusal, results, train
from matplotlib.figure import Figure
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader
from tqdm import tqdm

from common import Accelerator
from common.accelerator.run.run import Run
from common.accelerator.saving import checksums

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
    files = sorted(Path("run").glob("checkpoints/*/optimizer.pt"))
    assert [torch.load(file)["variables"][0]["tensors"] for file in files] == [[], []]
    assert not outcome["has_variables"]


def resumed_like_unbroken(script, kill_at):
    """`script` takes a Trainer, and returns what it holds in the end."""
    unbroken = script(Trainer("whole"))
    with pytest.raises(Killed):
        script(Trainer("run", kill_at))
    resumed = script(Trainer("run"))
    assert results(Path("run"))["resumed_from_step"] == kill_at
    return unbroken, resumed


def test_one_changed_entry_is_found_in_a_value_of_any_size(capsys):
    def script(trainer):
        array, tensor, texts = np.zeros((70_000, 3)), torch.zeros(300_000), np.array(["a"] * 2000, dtype=object)
        numbers, named, rows = [0] * 5000, dict.fromkeys(map(str, range(3000)), 0), [[0] * 40 for _ in range(900)]
        untouched = np.ones(10**6)
        for epoch in trainer.accelerator.epochs(trainer.loader, 3):
            for batch in trainer.loader:
                trainer.step(batch)
            array[7, 1] += untouched[0]
            tensor.data[7] += 1
            texts[7] += "b"
            numbers[7] += 1
            named["7"] += 1
            rows[7][epoch] += 1
        trainer.accelerator.end_training()
        return array.sum(), tensor.sum(), texts[7], sum(numbers), sum(named.values()), sum(map(sum, rows))

    unbroken, resumed = resumed_like_unbroken(script, 9)
    assert resumed == unbroken == (3, 3, "abbb", 3, 3, 3)
    said = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Checkpoints keep")]
    assert len(said) == 3 and "trainer" in said[0] and "untouched" not in "".join(said)
    assert "array (2 MB), tensor (1 MB), texts, numbers, named, rows" in said[-1]


def tables():
    days = pd.date_range("2020-03-01", periods=2, tz="Europe/Paris", name="day")
    columns = {
        "text": ["a", None],
        "kind": pd.Categorical(["y", "x"], ["y", "x", "z"], ordered=True),
        "count": pd.array([1, None], "Int64"),
        "mixed": [[1], datetime.date(2020, 1, 2)],
        "took": pd.to_timedelta([1, None], "ns"),
        "when": days,
        7: np.float32([0.1, np.nan]),
    }
    frame = pd.DataFrame(columns, index=days)
    return [frame, frame.set_index(["text", "count"]), frame[:0], frame[[]], frame.T, frame[[7, 7]]]


def test_tables_dates_and_durations_come_back_as_they_were():
    others = [datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), datetime.time(3), datetime.timedelta(-1, 2, 3)]
    others += [np.datetime64("2020-01-02"), np.timedelta64(3, "h"), pd.Timestamp("2020"), pd.NaT, pd.Timedelta(5)]
    others += [np.array(["ab", "c"]), np.zeros(1, [("x", "f4"), ("y", "i2")]), pd.Series([1.5], ["a"], name="s")]

    def script(trainer):
        grown, filled, made = pd.DataFrame(columns=["loss"], dtype=float), pd.DataFrame({"loss": np.zeros(3)}), []
        hidden = itertools.repeat(filled)  # leads to the table, but not by a variable
        for epoch in trainer.accelerator.epochs(trainer.loader, 3):
            for batch in trainer.loader:
                loss = trainer.step(batch).item()
            grown.loc[epoch] = filled.loc[epoch, "loss"] = loss
            made = made or [tables(), others]
        trainer.accelerator.end_training()
        return [grown, next(hidden), *made[0]], made[1]

    (unbroken, _), (frames, values) = resumed_like_unbroken(script, 9)
    for ours, theirs in zip(frames, unbroken, strict=True):
        pd.testing.assert_frame_equal(ours, theirs, check_freq=False)
    assert repr(values) == repr(others) and values[0] is not others[0]


class Settings:
    scale = 1.0


class Relabelled:
    def __init__(self):
        self.inputs, self.transform, self.cache = table(32).tensors[0].numpy().copy(), abs, {}

    def __len__(self):
        return 32

    def __getitem__(self, index):
        self.cache[index] = range(index)
        return (self.transform(self.inputs[index]),)


def test_data_a_class_and_a_librarys_object_are_restored_and_what_was_an_alias_is_spared(capsys):
    def script(trainer):
        Settings.scale = 1.0
        loader = trainer.accelerator.prepare(DataLoader(Relabelled(), 8))
        trainer.accelerator.ignore(loader.dataset.cache)
        scaler, first_order, best = StandardScaler(), [1, 2, 3], trainer.net
        order = first_order
        for epoch in trainer.accelerator.epochs(loader, 3):
            for batch in loader:
                trainer.step([batch[0] * Settings.scale * order[0]])
            Settings.scale /= 2
            loader.dataset.inputs[5] += 1
            scaler.partial_fit([[epoch]])
            order = order[::-1] if epoch == 0 else order
            best = copy.deepcopy(trainer.net) if epoch == 0 else best
        trainer.accelerator.end_training()
        return trainer.net[0].bias.tolist(), best[0].bias.tolist(), scaler.mean_.item(), first_order

    unbroken, resumed = resumed_like_unbroken(script, 9)
    assert resumed == unbroken and "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("kill_at", [8, 9])
def test_output_and_what_every_epoch_makes_again_stop_no_resume(kill_at, capsys):
    def script(trainer):
        writer, logger, bar, figure = None, logging.getLogger("mine"), tqdm(disable=True), Figure()
        steps, sizes, config, holder = 0, [], locals(), Relabelled()
        note = sizes.append

        def count():
            nonlocal steps
            steps += 1

        with open("log.csv", "a") as file:
            for epoch in trainer.accelerator.epochs(trainer.loader, 3):
                holder.transform = functools.partial(torch.mul, epoch + 1)
                for batch in trainer.loader:
                    trainer.step([holder.transform(batch[0])])
                    count()
                    note(steps)
                    bar.update()
                writer = writer or csv.DictWriter(file, ["epoch"])
                writer.writerow({"epoch": epoch})
                logger.setLevel(epoch)
                figure.gca().plot(sizes)
        trainer.accelerator.end_training()
        return trainer.net[0].bias.tolist(), sizes, "trainer" in config

    unbroken, resumed = resumed_like_unbroken(script, kill_at)
    assert resumed == unbroken and resumed[1:] == (list(range(1, 13)), True)
    assert set(re.findall(r"training has changed (\w+)", capsys.readouterr().err)) == {"holder"}


def counter():
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


@pytest.mark.parametrize("kill_at", [8, 9])
@pytest.mark.parametrize("changing", ["noise", "activation", "closure", "data.transform", "layer", "average"])
def test_what_cannot_be_restored_is_named_at_once_and_stops_a_resume(changing, kill_at, monkeypatch, capsys):
    def script(kill_at=None):
        trainer, activation, data, layer, average = Trainer("run", kill_at), torch.relu, Relabelled(), nn.ReLU(), None
        noise = itertools.cycle([1, 2, 3]) if changing == "noise" else [1]
        closure = counter() if changing == "closure" else int
        for epoch in trainer.accelerator.epochs(trainer.loader, 3):
            if changing == "average":
                average = average or torch.optim.swa_utils.AveragedModel(mlp())
                average.update_parameters(trainer.net)
            for batch in trainer.loader:
                trainer.step([layer(activation(data.transform(batch[0]))) * next(iter(noise)) + closure()])
            activation = torch.tanh if changing == "activation" else activation
            data.transform = torch.sin if changing == "data.transform" else data.transform
            layer = nn.Tanh() if changing == "layer" and epoch == 0 else layer
        trainer.accelerator.end_training()

    with pytest.raises(Killed):
        script(kill_at)
    assert capsys.readouterr().err.count(f"no checkpoint can hold: {changing} is now") == 1
    if (changing, kill_at) != ("average", 9):  # there the script has made it again, and it is filled
        assert f"\n  {changing} (in " in refusal(script)
        assert max(Path("run").glob("checkpoints/step-*")).name == f"step-{kill_at:08}"
        monkeypatch.setenv("DDP_RECIPES_CONTINUE", "run")
    script()
    assert results(Path("run"))["resumed_from_step"] == kill_at


def test_a_checkpoint_holds_a_views_own_numbers_and_keeps_no_old_value_alive():
    trainer, data, earlier = Trainer("run"), torch.zeros(10**6, 4), weakref.WeakSet()
    note = lambda tensor, add=earlier.add: add(tensor)  # noqa: E731
    rows = best = None
    gc.disable()
    try:
        for epoch in trainer.accelerator.epochs(trainer.loader, 3):
            for batch in trainer.loader:
                loss = trainer.step(batch)
            rows, best = data[epoch : epoch + 3], [loss.clone()]
            note(best[0])
            # What a CUDA graph does to its output when it runs again.
            torch._C._set_storage_data_ptr_access_error_msg(loss.untyped_storage()._cdata, "overwritten")
        assert len(list(earlier.data)) == 1 and len(rows) == 3
    finally:
        gc.enable()
    trainer.accelerator.end_training()
    assert Path("run/checkpoints/step-00000012/optimizer.pt").stat().st_size < 10**5


def test_an_iterator_that_is_kept_across_epochs_is_refused_with_the_rewrite():
    trainer = Trainer("run")
    batches = (batch for _ in itertools.count() for batch in trainer.loader)

    def loop():
        for _ in trainer.accelerator.epochs(trainer.loader, 3):
            trainer.step(next(batches))

    assert "max_updates=steps" in refusal(loop)


class Node:
    pass


def test_a_web_of_objects_is_walked_in_time_and_restored(tmp_path):
    def script(dies):
        torch.manual_seed(0)
        nodes = [Node() for _ in range(20)]
        for node in nodes:
            vars(node).update({f"to_{number}": other for number, other in enumerate(nodes)}, epochs=0)
        accelerator, net = Accelerator(run_dir=tmp_path, config={}), torch.nn.Linear(1, 1)
        loader = torch.utils.data.DataLoader(torch.ones(2, 1))
        model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters()), loader)
        for epoch in accelerator.epochs(loader, 3):
            if dies and epoch == 2:
                raise InterruptedError
            for x in loader:
                accelerator.backward(model(x).mean())
                optimizer.step()
            nodes[7].epochs += 1
        accelerator.end_training()
        return nodes[3].to_7.epochs, nodes[3].to_7 is nodes[7]

    with pytest.raises(InterruptedError):
        script(dies=True)
    assert script(dies=False) == (3, True)


class Bank:
    def __init__(self):
        self.cache = []

    def __getitem__(self, index):
        return self.cache[index]


def test_nothing_is_skipped_for_its_name_and_what_is_ignored_takes_no_room():
    def script(trainer):
        bank, scratch = Bank(), trainer.accelerator.ignore([])
        for _ in trainer.accelerator.epochs(trainer.loader, 3):
            for batch in trainer.loader:
                bank.cache.append(trainer.step(batch).item())
                scratch.append(itertools.count())
        trainer.accelerator.end_training()
        return bank.cache, len(scratch)

    unbroken, resumed = resumed_like_unbroken(script, 9)
    assert resumed == (unbroken[0], 3)
    assert "takes an object" in refusal(Trainer("other").accelerator.ignore, 3)


def test_a_long_history_is_saved_in_one_piece_without_its_secrets():
    def script(trainer):
        history, by_name, uploads = [], {}, []
        also_history = history
        for epoch in trainer.accelerator.epochs(trainer.loader, 3):
            for batch in trainer.loader:
                loss = np.float32(trainer.step(batch))
            history += [{"loss": loss, "tokens": number, "pair": (1, "a")} for number in range(2000)]
            by_name |= {f"{epoch} {number}": [number] for number in range(2000)}
            uploads += [f"https://me:Zx81kQ0pLm27@host/{number}" for number in range(2000)]
        trainer.accelerator.end_training()
        return repr(also_history), by_name

    unbroken, resumed = resumed_like_unbroken(script, 9)
    assert resumed == unbroken
    file = Path("run/checkpoints/step-00000012/optimizer.pt")
    nodes = {
        name: node
        for each in torch.load(file, weights_only=False)["variables"][0]["scopes"].values()
        for name, node in each.items()
    }
    assert nodes["by_name"][0] == "bulk" and b"Zx81kQ0pLm27" not in file.read_bytes()


def test_what_cannot_change_is_not_read_but_another_in_its_place_is_noticed(monkeypatch):
    import datasets

    read = []
    monkeypatch.setattr(checksums.Checksummer, "write", lambda self, data: read.append(len(bytes(data))) or None)
    trainer, paths = Trainer("quiet"), [(Path(f"{number}.png"), 1) for number in range(100_000)]
    rows = datasets.Dataset.from_dict({"x": np.zeros((1000, 1000), np.float32)})
    for epoch in trainer.accelerator.epochs(trainer.loader, 2):
        read *= epoch
        for batch in trainer.loader:
            trainer.step([batch[0] + len(paths) * len(rows) * 0])
    trainer.accelerator.end_training()
    assert 0 < sum(read) < 10 * len(paths), "one reading of either would be more"


def test_a_data_set_that_training_has_replaced_stops_a_resume():
    import datasets

    def script(trainer):
        rows = datasets.Dataset.from_dict({"x": range(9)})
        for _ in trainer.accelerator.epochs(trainer.loader, 3):
            for batch in trainer.loader:
                trainer.step([batch[0] * rows[0]["x"]])
            rows = rows.select(range(1, len(rows)))

    with pytest.raises(Killed):
        script(Trainer("run", 9))
    assert "rows (in " in refusal(script, Trainer("run"))


HELPER = "best, seen = 0, []\ndef keep(score):\n    global best\n    best = max(best, score)\n"
WITH_HELPER = """
import os
from habits import fit, mlp
from common import Accelerator
{early}
def opening(epoch, _):
    global steps
    import my_helper
    if epoch == 2 and os.environ.get("DIE"):
        raise InterruptedError
    my_helper.keep([1, 3, 2][epoch])
    my_helper.seen.append(epoch)
    steps += 1
steps = 0
fit(Accelerator(run_dir="run", config={{}}), mlp(), opening=opening)
"""


@pytest.mark.parametrize("early", ["import my_helper", ""])
def test_the_globals_of_every_own_module_are_restored_under_any_name_of_the_script(early, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_helper.py").write_text(HELPER)

    def launch(file):
        Path(file).write_text(WITH_HELPER.format(early=early))
        monkeypatch.setattr(sys, "argv", [file])
        monkeypatch.delitem(sys.modules, "my_helper", raising=False)
        with a_launch():
            return runpy.run_path(file, run_name="__main__")

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DIE", "1")
        launch("first.py")
    if early:
        held = launch("renamed.py")
        assert (held["steps"], held["my_helper"].best, held["my_helper"].seen) == (3, 3, [0, 1, 2])
    else:
        assert "best (in module my_helper, which must be imported before" in refusal(launch, "renamed.py")
    sys.modules.pop("my_helper", None)


@pytest.mark.parametrize("kill_at", [8, 9])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_text_file_that_a_restart_empties_gets_its_content_back(kill_at, encoding):
    def script(trainer):
        name = trainer.accelerator.run_dir.name
        with open(f"{name}.csv", "w", newline="", encoding=encoding) as file, open(f"{name}.log", "a") as log:
            writer = csv.writer(file)
            writer.writerow(["größe"])
            print("started", file=log)
            for _ in trainer.accelerator.epochs(trainer.loader, 3):
                for batch in trainer.loader:
                    writer.writerow([trainer.step(batch).item()])
            writer.writerow(["the end"])
        trainer.accelerator.end_training()
        return Path(f"{name}.csv").read_bytes()

    unbroken, resumed = resumed_like_unbroken(script, kill_at)
    assert unbroken == resumed == script(Trainer("run")) and Path("run.log").read_text() == "started\n" * 3


WRAPPERS = {
    "islice": lambda loader: itertools.islice(loader, 3),
    "zip": lambda loader: (batch for _, batch in zip(range(3), loader)),
    "tqdm": lambda loader: itertools.islice(tqdm(loader, disable=True), 3),
    "enumerate": lambda loader: (batch for _, batch in itertools.islice(enumerate(loader), 3)),
}


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", WRAPPERS)
def test_an_epoch_that_a_wrapper_cuts_short_is_resumed_from_its_start(name, monkeypatch):
    def script(trainer):
        for _ in trainer.accelerator.epochs(trainer.loader, 3):
            for batch in WRAPPERS[name](trainer.loader):
                trainer.step(batch)
        trainer.accelerator.end_training()
        return trainer.accelerator.updates, trainer.net[0].bias.tolist()

    with pytest.raises(Killed):
        script(Trainer("run", 5))
    assert script(Trainer("run")) == script(Trainer("whole")) and results(Path("run"))["resumed_from_step"] == 3

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Run, "can_resume_within_epoch", lambda _: True)  # as an earlier release has saved
        script(Trainer("earlier", 5))
    assert "would begin that epoch anew" in refusal(script, Trainer("earlier"))


def test_a_structure_that_holds_itself_has_a_steady_checksum():
    ring = []
    ring.append(ring)
    checksum = checksums.Checksummer().checksum
    assert checksum(ring) == checksum(ring) != checksum([[]])


class Phase(enum.Flag):
    WARM = enum.auto()
    COLD = enum.auto()


def test_a_member_of_an_enum_is_restored_and_a_global_generators_method_is_no_variable(capsys):
    def script(trainer):
        phase, draw, other_draw = Phase.WARM, random.randint, np.random.rand
        for epoch in trainer.accelerator.epochs(trainer.loader, 3):
            for batch in trainer.loader:
                trainer.step([batch[0] * phase.value + draw(0, 9) + other_draw()])
            phase = phase | Phase.COLD if epoch == 0 else phase
        trainer.accelerator.end_training()
        return phase, trainer.net[0].bias.tolist()

    unbroken, resumed = resumed_like_unbroken(script, 9)
    assert resumed == unbroken and "Warning" not in capsys.readouterr().err
