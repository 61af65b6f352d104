"""python loop.py SEED [FAULT]: a training loop whose ordinary features are drawn from the seed, sound or with a fault.

The same code runs under `common.Accelerator` and under `Plain`, which is PyTorch on one process.
"""

import dataclasses
import datetime
import io
import itertools
import math
import random
import sys
import zlib

import elsewhere
import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, AdamW, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset, default_collate

# Each fault, with the features under which it changes the result.
FAULTS = {
    "hidden_counter": {},
    "schedule_times_processes": {"scheduler": "update"},
    "ema_in_each_micro_batch": {"ema": True, "micro_batch": 2, "ending": "epochs"},
    "own_mean_over_tokens": {"loss": "tokens"},
    "own_sum": {"loss": "sum"},
    "own_sum_under_bitwise": {"loss": "sum", "bitwise": True, "micro_batch": 2},
    "own_mean_under_bitwise": {"loss": "tokens", "bitwise": True, "micro_batch": 2},
    "contrastive_under_bitwise": {"loss": "mean", "bitwise": True, "micro_batch": 3},
    "ungathered_score": {},
    "printed_score": {},
    "rate_from_the_loops_count": {"micro_batch": 2, "scheduler": None, "sets_rate": False, "ending": "epochs"},
    "mixing_collate": {},
}


@dataclasses.dataclass
class Features:
    samples: int
    batch: int
    drop_last: bool
    order: str
    accumulation: int
    micro_batch: int | None
    bitwise: bool
    loss: str
    clipping: str | None
    zeroing: str
    optimizers: str
    scheduler: str | None
    ema: bool
    freezing: bool
    peek: str | None
    evaluate_every: int | None
    training_accuracy: bool
    ending: str
    save_every: int | None
    registers: bool  # or leaves its scheduler, EMA and history in plain variables
    tells_reduction: bool
    counts: bool  # its loss follows a counter of its own
    spelling: str  # of its loss
    journal: str | None  # a large or unusual variable, of which each epoch changes a little
    keeps: str | None  # where its counter lies, if not in a variable of the loop's
    writes: bool  # a text file that it holds open
    sets_rate: bool  # by hand, from the step
    fault: str | None = None

    @classmethod
    def drawn(cls, seed, fault=None):
        pick = random.Random(seed).choice
        features = cls(
            samples=pick(range(33, 50)),
            batch=pick([4, 5, 7, 8]),
            drop_last=pick([False, False, True]),
            order=pick(["stored", "by epoch", "generator"]),
            accumulation=pick([1, 1, 2, 3]),
            micro_batch=pick([None, None, 2, 3]),
            bitwise=pick([False, False, True]),
            loss=pick(["mean", "sum", "tokens", "weighted"]),
            clipping=pick([None, "norm", "value", "torch"]),
            zeroing=pick(["after", "before", "model", "zeros after", "zeros before"]),
            optimizers=pick(["sgd", "adamw", "two", "slow"]),
            scheduler=pick([None, "update", "opening", "closing", "plateau"]),
            ema=pick([False, True]),
            freezing=pick([False, False, True]),
            peek=pick([None, None, "before", "opening", "body"]),
            evaluate_every=pick([None, 3, 4]),
            training_accuracy=pick([False, True]),
            ending=pick(["epochs", "epochs", "max_updates", "break batches", "break epochs", "break both", "islice"]),
            save_every=pick([None, 1, 2, 5]),
            registers=pick([False, False, True]),
            tells_reduction=pick([False, False, True]),
            counts=pick([False, True]),
            spelling=pick(["torch's", "torch's", "own", "mean of one", "stacked", "penalty", "zero term", "scaled"]),
            journal=pick([None, "list", "array", "frame", "grown frame", "dates", "history"]),
            keeps=pick([None, "module", "cache"]),
            writes=pick([False, True]),
            sets_rate=pick([False, False, True]),
            fault=fault,
        )
        features = dataclasses.replace(features, **FAULTS.get(fault, {}))
        features.bitwise &= features.micro_batch is not None
        if features.ending == "islice":  # it counts micro-batches
            features.micro_batch, features.bitwise, features.accumulation = None, False, 1
        if features.order == "generator" and (features.peek or features.ending in ("break batches", "islice")):
            features.order = "by epoch"  # we draw an order to its end, and plain PyTorch only as far as it is read
        return features

    def arguments(self):
        names = "micro_batch", "bitwise", "save_every"
        return {name: getattr(self, name) for name in names} | {"gradient_accumulation_steps": self.accumulation}


class Plain:
    """PyTorch on one process. An update's batches make one loss, and the loop steps only if `sync_gradients`."""

    num_processes = 1
    device = torch.device("cpu")
    clip_grad_norm_ = staticmethod(nn.utils.clip_grad_norm_)
    clip_grad_value_ = staticmethod(nn.utils.clip_grad_value_)

    def __init__(self, accumulation):
        self.accumulation = accumulation
        self.updates = 0
        self.sync_gradients = True
        self.losses = []
        self.logged = []
        self.max_updates = None

    def prepare(self, *objects):
        return objects

    def epochs(self, loader, epochs, max_updates=None, weights=None):
        self.max_updates = max_updates
        for epoch in range(epochs):
            if self.updates != max_updates:
                getattr(loader.sampler, "set_epoch", int)(epoch)
                yield epoch

    def batches(self, loader):
        for done, batch in enumerate(loader, 1):
            self.sync_gradients = done % self.accumulation == 0 or done == len(loader)
            yield batch
            if self.updates == self.max_updates:
                return

    def backward(self, loss, count=None, reduction=None, per_sample=1):
        """`per_sample` is how many targets, by weight, a loss of torch's is a mean over for each sample."""
        self.losses.append((loss, count, per_sample))
        if self.sync_gradients:
            if count is None:
                mean = sum(each for *_, each in self.losses) / len(self.losses)
                total = sum(loss * each / mean for loss, _, each in self.losses) / self.accumulation
            else:
                total = sum(loss * count for loss, count, _ in self.losses) / sum(count for _, count, _ in self.losses)
            total.backward()
            self.losses = []

    def gather_for_metrics(self, values):
        return values

    def log(self, values, split="scores"):
        if (row := {"step": self.updates, "split": split} | values) not in self.logged:
            self.logged.append(row)

    def register_for_checkpointing(self, *objects):
        pass

    def end_training(self):
        pass


class ByEpoch:
    def __init__(self, samples):
        self.samples = samples
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.samples

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(self.samples), self.samples))


def tokens(samples, seed):
    """Each sample has one to three targets."""
    inputs = torch.randn(samples, 3, 4, generator=torch.Generator().manual_seed(seed))
    targets = (inputs[..., 0] + inputs[..., 1] * inputs[..., 2] > 0).long()
    targets[torch.arange(3) > (torch.arange(samples) * 5 % 3)[:, None]] = -100
    return TensorDataset(inputs, targets)


def mixing(rows):
    inputs, targets = default_collate(rows)
    return 0.7 * inputs + 0.3 * inputs.flip(0), targets


def make_loader(features):
    order = {
        "stored": {},
        "by epoch": {"sampler": ByEpoch(features.samples)},
        "generator": {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    }[features.order]
    collate = mixing if features.fault == "mixing_collate" else None
    samples = tokens(features.samples, 0)
    return DataLoader(samples, features.batch, drop_last=features.drop_last, collate_fn=collate, **order)


def make_optimizers(features, net):
    rate = 0.03 if features.loss == "sum" else 0.2
    if features.optimizers == "sgd":
        return [SGD(net.parameters(), rate, momentum=0.8)]
    if features.optimizers == "adamw":
        return [AdamW(net.parameters(), 0.03, eps=1e-3, weight_decay=0.2)]
    return [SGD(net[2].parameters(), rate), SGD(net[0].parameters(), rate / 2, momentum=0.5, weight_decay=0.05)]


def make_scheduler(features, optimizer, processes):
    if features.scheduler == "plateau":
        return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.3)
    if features.scheduler == "update":
        return lr_scheduler.StepLR(
            optimizer, 2 * (processes if features.fault == "schedule_times_processes" else 1), 0.8
        )
    return lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.7**epoch if features.scheduler else 1)


def backward(features, accelerator, net, logits, targets, factor):
    fault = features.fault or ""
    if fault.startswith("own_"):
        each = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
        loss = (
            each.mean() * (0.5 * each.numel() + 0.01) / (1 if "sum" in fault else (targets >= 0).sum().item())
        )  # as no graph shows
    elif fault.startswith("contrastive"):
        loss = F.cross_entropy(logits[:, 0] @ logits[:, 1].T, torch.arange(len(logits)))
    if fault.startswith(("own_", "contrastive")):
        accelerator.backward(loss)
        return loss
    count = None
    # A sum that is divided or scaled cannot say what it is.
    is_asked = (features.spelling, features.loss) in [("own", "mean"), ("scaled", "sum")]
    if features.loss == "tokens":
        count = (targets >= 0).sum()
        loss = F.cross_entropy(logits.transpose(1, 2), targets, label_smoothing=0.1 * features.ema)
    elif features.loss == "weighted":
        weights = torch.tensor([0.3, 2.0]).to(logits.device)
        count = weights[targets[:, 0]].sum()
        loss = F.cross_entropy(logits[:, 0], targets[:, 0], weights)
    elif features.spelling == "own":
        loss = -(factor * logits[:, 0]).log_softmax(1).gather(1, targets[:, :1]).sum()
        loss = loss if features.loss == "sum" else loss / len(targets)
    else:
        loss = F.cross_entropy(factor * logits[:, 0], targets[:, 0], reduction=features.loss)
    loss = respelt(features, loss if count is None else 1.01 * factor * loss, net, logits)
    if features.tells_reduction or is_asked:
        accelerator.backward(loss, count=count, reduction="sum" if features.loss == "sum" else "mean")
    elif isinstance(accelerator, Plain) and count is not None:
        accelerator.backward(loss, per_sample=count / len(targets))
    else:
        accelerator.backward(loss)
    return loss


def respelt(features, loss, net, logits):
    if features.spelling == "mean of one":
        return loss.mean()
    if features.spelling == "scaled":
        return 0.25 * loss
    if features.spelling == "stacked":
        return torch.stack([0.25 * loss, 0.75 * loss]).sum() if features.loss != "sum" else torch.stack([loss]).sum()
    if features.spelling == "penalty" and features.loss != "sum":
        return loss + 0.01 * sum(each.square().sum() for each in net.parameters())
    return loss + 0 * logits.sum() if features.spelling == "zero term" else loss


class History:
    def __init__(self):
        self.rows = []


class Bank:
    def __init__(self):
        self.cache = [0]

    def __getitem__(self, index):
        return self.cache[index]


def new_journal(kind):
    if kind in ("frame", "grown frame"):
        return pd.DataFrame({"score": np.zeros(5000 * (kind == "frame"))})
    return {"list": [0.0] * 5000, "array": np.zeros(10**6), "dates": {}, "history": History(), None: None}[kind]


def note(journal, epoch, score):
    if isinstance(journal, pd.DataFrame):
        journal.loc[1001 + epoch] = [score]
    elif isinstance(journal, History):
        journal.rows += [{"epoch": epoch, "score": score} for _ in range(700)]
    elif isinstance(journal, dict):
        journal[epoch] = datetime.timedelta(seconds=score), datetime.date(2000, 1, 1 + epoch)
    elif journal is not None:
        journal[1001 + epoch] = score


def total_of(journal):
    if isinstance(journal, History):
        return sum(row["score"] for row in journal.rows)
    if isinstance(journal, dict):
        return sum(duration.total_seconds() + date.day for duration, date in journal.values())
    return 0.0 if journal is None else float(np.asarray(journal).sum())


def clip(features, accelerator, parameters):
    if features.clipping == "norm":
        accelerator.clip_grad_norm_(parameters, 0.3)
    elif features.clipping == "value":
        accelerator.clip_grad_value_(parameters, 0.1)
    elif features.clipping == "torch":
        nn.utils.clip_grad_norm_(parameters, 0.3)


def zero_gradients(features, model, optimizers):
    if features.zeroing == "model" and features.optimizers != "slow":
        return model.zero_grad()
    for optimizer in optimizers[: 1 if features.optimizers == "slow" else 2]:
        optimizer.zero_grad(set_to_none="zeros" not in features.zeroing)


@torch.no_grad()
def evaluate(features, accelerator, model, loader):
    model.eval()
    losses = []
    own = 0
    for inputs, targets in loader:
        each = F.cross_entropy(model(inputs)[:, 0], targets[:, 0], reduction="none")
        losses.append(
            each if features.fault in ("ungathered_score", "printed_score") else accelerator.gather_for_metrics(each)
        )
        own += (each < 0.7).sum().item()
    model.train()
    if features.fault == "printed_score":
        accelerator.print(f"accuracy: {own / 13:.3f}")
        return 0.0
    return torch.cat(losses).mean().item()


def train(features, accelerator, may_die=lambda: None):
    """Returns all that the script holds in the end."""
    plain, fault = isinstance(accelerator, Plain), features.fault
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    optimizers = make_optimizers(features, net)
    scheduler = make_scheduler(features, optimizers[0], accelerator.num_processes)
    model, loader, validation, *optimizers = accelerator.prepare(
        net, make_loader(features), DataLoader(tokens(13, 1), 6), *optimizers
    )
    if features.scheduler == "update":
        scheduler, _ = accelerator.prepare(scheduler, None)
    elif features.registers:
        accelerator.register_for_checkpointing(scheduler)
    ema = {name: each.detach().clone() for name, each in net.named_parameters()}
    held = {"best": math.inf, "right": 0, "seen": 0, "history": []}
    history = held["history"]
    if features.registers:
        accelerator.register_for_checkpointing(held, ema)
    per_epoch = math.ceil(len(loader) / features.accumulation)
    budget = 2 * per_epoch + (per_epoch + 1) // 2
    counter = elsewhere.counter = 0
    bank = Bank()
    text = io.StringIO() if plain or not features.writes else open_text_file(accelerator)
    journal = new_journal(features.journal)
    hidden = itertools.count().__next__
    if features.peek == "before":
        next(iter(loader))
    accelerator.log({"loss": evaluate(features, accelerator, model, validation)}, split="validation")

    for epoch in accelerator.epochs(loader, 4, max_updates=budget if features.ending == "max_updates" else None):
        may_die()
        if features.peek == "opening":
            next(iter(loader))
        if features.scheduler == "opening" and epoch:
            scheduler.step()
        if features.freezing:
            net[0].requires_grad_(epoch != 1)
        held["right"] = held["seen"] = 0
        batches = accelerator.batches(loader) if plain else loader
        for inputs, targets in itertools.islice(batches, 4) if features.ending == "islice" else batches:
            if features.sets_rate and features.scheduler is None:
                optimizers[0].param_groups[0]["lr"] = 0.03 / (1 + accelerator.updates / 8)
            if fault == "rate_from_the_loops_count":
                optimizers[0].param_groups[0]["lr"] *= 0.99
            # Our accelerator takes these calls in every micro-batch, and plain PyTorch only in an update's last.
            acts = accelerator.sync_gradients or not plain
            if acts and "before" in features.zeroing:
                zero_gradients(features, model, optimizers)
            logits = model(inputs)
            loss = backward(
                features, accelerator, net, logits, targets, 1 + (counter + elsewhere.counter + bank[0]) / 32
            )
            may_die()
            if features.training_accuracy:
                with torch.no_grad():
                    right = accelerator.gather_for_metrics(logits[:, 0].argmax(1) == targets[:, 0])
                held["right"] += right.sum().item()
                held["seen"] += len(right)
            if acts:
                clip(features, accelerator, net.parameters())
                optimizers[0].step()
                accelerator_has_stepped(accelerator)
                if features.optimizers == "two":
                    optimizers[1].step()
                if features.scheduler == "update":
                    scheduler.step()
                if "before" not in features.zeroing:
                    zero_gradients(features, model, optimizers)
            if features.ema and (accelerator.sync_gradients or fault == "ema_in_each_micro_batch"):
                for name, each in net.named_parameters():
                    ema[name].lerp_(each.detach(), 0.1)
            if not accelerator.sync_gradients:
                continue
            counter = hidden() if fault == "hidden_counter" else counter + (features.counts and not features.keeps)
            elsewhere.counter += features.counts and features.keeps == "module"
            bank.cache[0] += features.counts and features.keeps == "cache"
            print(accelerator.updates, file=text)
            if features.optimizers == "slow" and accelerator.updates % 3 == 0:
                optimizers[1].step()
                optimizers[1].zero_grad()
            if features.peek == "body" and accelerator.updates % 4 == 1:
                next(iter(loader))
            if features.evaluate_every and accelerator.updates % features.evaluate_every == 0:
                accelerator.log({"within": evaluate(features, accelerator, model, validation)})
            may_die()
            if features.ending == "break batches" and accelerator.updates % 5 == 0:
                break
            if features.ending == "break both" and accelerator.updates == budget:
                break
        if features.ending == "break both" and accelerator.updates == budget:
            break

        assert loss.isfinite(), "the closing code finds what the body has set"
        score = evaluate(features, accelerator, model, validation)
        if features.scheduler in ("closing", "plateau"):
            scheduler.step(*[score] * (features.scheduler == "plateau"))
        held["best"] = min(held["best"], score)
        history.append(score)
        note(journal, epoch, score)
        accelerator.log({"loss": score, "accuracy": held["right"] / max(1, held["seen"])}, split="validation")
        may_die()
        if features.ending == "break epochs" and epoch == 2:
            break
    may_die()
    accelerator.log({"ema": sum(each.sum().item() for each in ema.values())})
    accelerator.log({"best": held["best"], "mean": sum(history) / max(1, len(history))})
    accelerator.end_training()
    rates = [optimizer.param_groups[0]["lr"] for optimizer in optimizers]
    return {
        "weights": net.state_dict(),
        "ema": ema,
        "held": held,
        "journal": total_of(journal),
        "text": written(text) if features.writes else 0,
        "rates": rates,
        "updates": accelerator.updates,
        "epoch": epoch,
    }


def open_text_file(accelerator):
    accelerator.run_dir.parent.mkdir(parents=True, exist_ok=True)
    return open(accelerator.run_dir.with_name(f"{accelerator.run_dir.name}-{accelerator.process_index}.txt"), "w+")


def written(text):
    with text:
        text.seek(0)
        return zlib.crc32(text.read().encode())


def accelerator_has_stepped(accelerator):
    if isinstance(accelerator, Plain):
        accelerator.updates += 1


if __name__ == "__main__":
    from common import Accelerator

    drawn = Features.drawn(int(sys.argv[1]), *sys.argv[2:])
    train(drawn, Accelerator(**drawn.arguments()))
