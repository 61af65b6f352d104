"""Rules that need several processes. Each function runs in every one, and asserts for itself."""

import random
import traceback
from collections import namedtuple
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accelerate import PartialState
from accelerate.utils import TorchDynamoPlugin, gather_object
from habits import Plain, fit, mlp, table
from helpers import logged
from torch import nn
from torch.utils.data import DataLoader

from common import Accelerator, optim
from common.accelerator.processes.exchange import collectives
from common.accelerator.processes.shared_sums import SharedSums
from common.accelerator.run.evaluation import Evaluations
from common.errors import UserError

RULES = {}
Pair = namedtuple("Pair", "ids names")


def rule(function):
    RULES[function.__name__] = function


@rule
def a_gather_gives_what_one_process_has(make):
    forms = [
        lambda ids: [torch.full((int(each) + 1,), each) for each in ids],  # a tensor for each sample
        lambda ids: [{"boxes": torch.full((2, 4), each)} for each in ids.double()],
        lambda ids: [ids, ids[:, None].double()],
        lambda ids: (ids, 2 * ids),
        lambda ids: Pair(ids.numpy(), [str(each) for each in ids.tolist()]),
        lambda ids: {"flat": ids.repeat_interleave(3), "odd": ids % 2 == 1, "none": None},
        lambda ids: tuple(str(each) * 900 for each in ids.tolist()),
        lambda ids: ids[:, None].expand(-1, 3).bfloat16(),
    ]
    accelerator = make()
    for form in forms:
        for batches in DataLoader(range(25), 9), DataLoader(range(25), 12):
            for ids, whole in zip(accelerator.prepare(batches), batches):
                assert repr(accelerator.gather_for_metrics(form(ids))) == repr(form(whole))


@rule
def a_repeated_mean_counts_once_for_each_sample(make):
    accelerator, values = make(), torch.arange(17.0) ** 2
    gathered = [accelerator.gather_for_metrics(x.mean().repeat(8)) for x in accelerator.prepare(DataLoader(values, 8))]
    assert len(torch.cat(gathered)) == 17 and torch.cat(gathered).mean() == pytest.approx(values.mean())


@rule
def what_a_step_logs_of_its_own_batch_is_the_whole_batchs(make):
    accelerator, net, whole = make(), mlp(), []
    inputs, labels = table(25).tensors
    model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0), DataLoader(table(25), 8))
    for _ in accelerator.epochs(loader, 1):
        for x, y in loader:
            accelerator.backward(loss := F.cross_entropy(model(x), y))
            optimizer.step()
            accelerator.log({"mean": x.mean(), "seconds_per_step": accelerator.process_index})
            if accelerator.is_main_process:
                accelerator.log({"on_main": loss.item()})
            if accelerator.updates == 3:
                break
        accelerator.log({"last": loss.item()})
    accelerator.end_training()
    for x, y in zip(inputs[:24].split(8), labels[:24].split(8)):
        whole += [x.mean().item(), F.cross_entropy(net(x), y).item()]
    found = [row[name] for row in logged(accelerator.run_dir) for name in ("mean", "on_main", "last") if name in row]
    assert found == pytest.approx([*whole, whole[-1]], rel=1e-5)


@rule
def a_first_share_without_targets_may_give_a_plain_zero(make):
    def loss(model, x, y):
        return F.cross_entropy(model(x), y) if (y >= 0).any() else model(x).sum() * 0

    data = table(24)
    data.tensors[1][:4] = -100
    trained = [fit(each, mlp(), DataLoader(data, 8), loss=loss).state_dict() for each in (make(), Plain())]
    torch.testing.assert_close(*trained)


@rule
def a_batch_without_labels_is_no_divergence(make):
    data = table(24)
    data.tensors[1][8:16] = -100
    trained = [fit(each, mlp(), DataLoader(data, 8)).state_dict() for each in (make(), Plain())]
    torch.testing.assert_close(*trained)


@rule
def counts_that_tie_are_gathered(make):
    accelerator, counts = make(), []

    def loss(model, x, y):
        with torch.no_grad():
            counts.append(accelerator.gather_for_metrics(torch.tensor(len(y))).sum().item())
        return F.cross_entropy(model(x), y)

    fit(accelerator, mlp(), DataLoader(table(12), 6), loss=loss)
    assert counts == [6] * 6


@rule
def seeding_fixes_an_evaluations_noise(make):
    for number, (seed, draw) in enumerate(
        [(torch.manual_seed, torch.rand), (np.random.seed, np.random.rand), (random.seed, lambda _: [random.random()])]
    ):
        accelerator, noises = make(number), []
        loader = accelerator.prepare(DataLoader(range(7), 3, shuffle=True))

        def evaluate(*_, seed=seed, draw=draw, loader=loader, noises=noises, accelerator=accelerator):
            seed(7)
            noises.append([[(ids.tolist(), float(draw(1)[0])) for ids in loader] for _ in range(2)])
            for ids in loader:
                accelerator.gather_for_metrics(ids)  # or it would be a score of one share

        fit(accelerator, mlp(), opening=evaluate)
        assert noises[0][0] == noises[1][0] == noises[2][0] != noises[0][1]


class WorkerNoise(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.ones(6), torch.tensor([torch.utils.data.get_worker_info().seed, torch.initial_seed() % 2**62])


@rule
def a_workers_seed_follows_the_seed_the_epoch_and_the_rank(make):
    seeds = []
    for number, seed in enumerate([1, 2, 1]):
        net = mlp()
        torch.manual_seed(seed)
        loader = DataLoader(WorkerNoise(), 6, num_workers=1)
        fit(make(number), net, loader, loss=lambda model, x, y: seeds.extend(y[0].tolist()) or model(x).mean())
    assert seeds[:6] == seeds[12:]
    assert len(set(gather_object(seeds))) == 12 * PartialState().num_processes


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x).tanh())


@rule
def regional_compilation_keeps_bitwises_bytes(make):
    expected = fit(make(0, bitwise=True, micro_batch=2), Blocks()).state_dict()
    accelerator = make(1, bitwise=True, micro_batch=2)
    plugin = TorchDynamoPlugin(backend="eager", use_regional_compilation=True)
    with mock.patch.object(accelerator.state, "dynamo_plugin", plugin), torch._dynamo.config.patch(optimize_ddp=True):
        torch.testing.assert_close(fit(accelerator, Blocks()).state_dict(), expected, rtol=0, atol=0)


@rule
def a_bare_accelerator_on_one_process_disturbs_nothing(make):
    expected = fit(make(0, gradient_accumulation_steps=2), mlp()).state_dict()
    accelerator = make(1, gradient_accumulation_steps=2)
    Accelerator()
    net = fit(accelerator, mlp(), after_step=lambda: accelerator.is_main_process and Accelerator())
    torch.testing.assert_close(net.state_dict(), expected, rtol=0, atol=0)
    assert (accelerator.run_dir / "results.json").exists()


@rule
def a_config_with_ranks_and_local_paths_is_the_same_run(make):
    rank = PartialState().process_index
    for _ in range(2):
        fit(make(config={"local_rank": rank, "scratch": Path(f"disk-{rank}")}), mlp())


@rule
def a_closure_is_refused_with_micro_batches(make):
    accelerator, net = make(micro_batch=1), mlp()
    model, optimizer, loader = accelerator.prepare(net, torch.optim.LBFGS(net.parameters()), DataLoader(table(12), 6))
    with pytest.raises(UserError, match="closure"):
        for _ in accelerator.epochs(loader, 1):
            for x, _ in loader:
                accelerator.backward(model(x).mean())
                optimizer.step(lambda x=x: accelerator.backward(model(x).mean()))


@rule
def each_process_gets_its_own_running_sums_back(make):
    def script(number, kill_at=None):
        accelerator, net, total, shared = make(number, save_every=1), mlp(), torch.zeros(()), torch.zeros(10**5)
        model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters()), DataLoader(table(24), 6))
        for _ in accelerator.epochs(loader, 2):
            for x, _ in loader:
                if accelerator.updates == kill_at:
                    return None
                accelerator.backward(model(x).mean())
                optimizer.step()
                total += x.sum()
                shared += 1
        accelerator.end_training()
        return total.item(), shared.sum().item()

    script(0, kill_at=6)
    assert script(0) == script(0) == script(1)


@rule
def an_evaluation_loaders_length_counts_its_micro_batches(make):
    (loader := DataLoader(range(25), 12)).micro_batch = 2
    loader = make().prepare(loader)
    assert len(loader) == sum(1 for _ in loader) > 3


@rule
def a_training_batch_is_gathered_in_evaluation_mode_too(make):
    accelerator, counts = make(), []

    def loss(model, x, y):
        model.eval()
        counts.append(len(accelerator.gather_for_metrics(y >= 0)))
        counts.append(len(accelerator.gather_for_metrics(x[x > 0])) == (table(6).tensors[0] > 0).sum())
        return model.train()(x).mean()

    fit(accelerator, mlp(), DataLoader(table(6), 6), loss=loss)
    assert counts == [6, True] * 3


@rule
def a_plain_loss_adds_no_collective(make):
    counts = []
    for number, loss in enumerate([F.cross_entropy, lambda z, y: z.mean()]):
        at = []
        with (
            mock.patch("common.accelerator.processes.rank_sync.SECONDS_APART", 1e6),
            mock.patch.object(SharedSums, "sum_", autospec=True, side_effect=SharedSums.sum_) as in_memory,
        ):
            loader = DataLoader(table(60), 6)

            def after_step(at=at, in_memory=in_memory):
                at.append(collectives() + in_memory.call_count)

            fit(make(number), mlp(), loader, loss=lambda m, x, y, f=loss: f(m(x), y), after_step=after_step)
        counts.append(at[8] - at[5])
    assert counts[0] == counts[1] == 3 * (PartialState().num_processes > 1)


@rule
def muon_keeps_unlike_machines_together(make):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Unflatten(1, (6, 1, 1)), nn.Conv2d(6, 4, 1), nn.Conv2d(4, 2, 1), nn.Flatten())
    exact, error = optim.orthogonalise, 1 + 1e-5 * PartialState().process_index
    with mock.patch.object(optim, "orthogonalise", lambda *given: exact(*given) * error):
        fit(make(), net, optimizer=optim.Muon(net.parameters()))
    assert len(set(gather_object([net[1].weight.sum().item()]))) == 1


class Named(torch.utils.data.Dataset):
    """Its labels are looked up when a sample is read."""

    def __init__(self, ids, noise=None, cache=None):
        self.ids, self.noise, self.cache = ids, noise, cache

    def __len__(self):
        return 200

    def __getitem__(self, index):
        flipped = self.noise and self.noise.random() < 0.1
        return torch.full([6], -index / 200 if flipped else index / 200), self.ids["ab"[index % 2]]


@rule
def processes_with_different_data_stop(make):
    if (state := PartialState()).num_processes == 1:
        return
    last = int(state.is_last_process)
    ids, own_seed = {"a": last, "b": 1 - last}, torch.Generator().manual_seed(state.process_index)
    one_label = table(200)
    one_label.tensors[1][77] = last

    def collate(samples):
        return torch.stack([x for x, _ in samples]), torch.tensor([ids[name] for _, name in samples])

    loaders = [
        DataLoader(Named(ids), 50),
        DataLoader(Named(ids, noise=random.Random()), 50),
        DataLoader(Named({"a": "a", "b": "b"}), 50, collate_fn=collate),
        DataLoader(torch.utils.data.random_split(table(200), [150, 50], own_seed)[0], 50),
        DataLoader(table(200), 50, sampler=torch.utils.data.SubsetRandomSampler(range(last, 100 + last))),
        DataLoader(one_label, 50),
    ]
    for number, loader in enumerate(loaders):
        with pytest.raises(UserError, match="the processes hold different data"):
            fit(make(number), mlp(), loader)
    (accelerator := make(8)).describe(facts={"data_digest": last})
    with pytest.raises(UserError, match="the processes hold different data"):
        fit(accelerator, mlp())
    (accelerator := make(9)).prepare(loaders[3])
    with pytest.raises(UserError, match="the Subset of process"):
        fit(accelerator, mlp())


@rule
def fresh_draws_and_a_cache_are_no_difference_in_the_data(make):
    ids, rank = {"a": 0, "b": 1}, PartialState().process_index
    datasets = Named(ids, random.Random()), Named(ids, random.Random(rank)), Named(ids, cache=torch.ones(rank + 1))
    for number, dataset in enumerate(datasets):
        fit(accelerator := make(number), mlp(), DataLoader(dataset, 50))
        assert accelerator.updates == 12


@rule
def the_timeout_is_the_one_asked_for(make):
    if make().num_processes > 1:
        assert torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout.seconds == 600


def main(root):
    root.mkdir(parents=True, exist_ok=True)
    for name, function in RULES.items():
        Evaluations.newest = None  # each case stands for a launch of its own

        def make(number=0, name=name, **options):
            return Accelerator(run_dir=root / name / str(number), **{"config": {}} | options)

        try:
            with mock.patch("common.accelerator.display.report.draw_report", return_value=b""):
                function(make)
            outcome = "ok"
        except BaseException:
            outcome = traceback.format_exc()
        (root / f"{name}-{PartialState().process_index}.txt").write_text(outcome)
