"""A prepared loader. Every process draws the same batches from the user's sampler, and fetches only its own passes."""

import collections
import itertools
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from ..errors import UserError
from ..processes.watch import obey_only_parent
from .passes import Cut, Turn
from .randomness import Place, reseed, watching_for_draws

KEPT_SETTINGS = ("num_workers", "pin_memory", "timeout", "prefetch_factor", "persistent_workers")


class Request(NamedTuple):
    batch: list[Any]
    offsets: list[int]
    place: Place


class Fetcher:
    """Stands for the user's data set. A sample's random numbers follow its place in the batch, not its process."""

    def __init__(self, source: DataLoader) -> None:
        self.dataset: Any = source.dataset
        self.collate, self.start_worker = source.collate_fn, source.worker_init_fn
        self.draws = False

    def __getitems__(self, request: Request) -> Any:
        indices = [request.batch[offset] for offset in request.offsets]
        if getattr(self.dataset, "seeds_itself", False):
            return self.collate(self.fetch(indices))
        if not self.draws:  # seeding each sample is slow, so it waits until a draw has been seen
            batch, self.draws = watching_for_draws(lambda: self.collate(self.fetch(indices)))
            if not self.draws:
                return batch
        samples = []
        for index, offset in zip(indices, request.offsets):
            reseed(*request.place, offset, 1)
            alone = self.fetch([index])
            if not (isinstance(alone, list) and len(alone) == 1):  # the data set makes whole batches
                return self.collate(self.fetch(indices))
            samples += alone
        return self.collate(samples)

    def fetch(self, indices: list[Any]) -> Any:
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(indices)
        return [self.dataset[index] for index in indices]

    def in_worker(self, number: int) -> None:
        obey_only_parent()
        # A worker's own set-up looks for its copy of the data set here.
        object.__setattr__(torch.utils.data.get_worker_info(), "dataset", self.dataset)
        if self.start_worker:
            self.start_worker(number)


class Requests:
    """The batch sampler that Accelerate deals out: it yields whatever the iteration that is starting has put here."""

    upcoming: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.upcoming


class Loader(DataLoader):
    """Has the attributes and the length of the user's loader."""

    def __init__(
        self, source: DataLoader, shard: Callable[[DataLoader], Any], iterate: Callable[["Loader"], Iterator[Any]]
    ) -> None:
        refuse_unsuitable(source)
        vars(self).update(vars(source))
        self.iterate, self.requests, self.fetcher = iterate, Requests(), Fetcher(source)
        self.order = 0  # a checksum of the latest iteration's first batch, which the processes compare
        # A stop signal would kill a fork server, and the workers with it, before the save.
        forked = "fork" if self.num_workers and sys.platform == "linux" else None
        inner: DataLoader = DataLoader(
            self.fetcher,  # type: ignore[arg-type]
            batch_sampler=self.requests,  # type: ignore[arg-type]
            collate_fn=unchanged,
            worker_init_fn=self.fetcher.in_worker,
            multiprocessing_context=source.multiprocessing_context or forked,
            generator=torch.Generator(),  # or starting an iteration would draw from the global one
            **{name: getattr(source, name) for name in KEPT_SETTINGS},
        )
        self.shard = shard(inner)

        samplers = [self.batch_sampler, getattr(self.batch_sampler, "sampler", None)]
        own_generator = any(getattr(each, "generator", None) for each in [self, *samplers])
        from_torch = all(type(each).__module__.startswith("torch.") for each in samplers)
        # Such a sampler may draw at any time, and its next order may depend on the earlier ones.
        self.stateful = (own_generator or not from_torch) and not getattr(self.dataset, "seeds_itself", False)

    def __iter__(self) -> Any:
        return self.iterate(self)

    def set_epoch(self, epoch: int) -> None:
        for each in self.batch_sampler, getattr(self.batch_sampler, "sampler", None), self.dataset:
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    @property
    def total_batch_size(self) -> int | None:
        return getattr(self.batch_sampler, "batch_size", None)

    def batches(self, place: Place) -> Iterator[list[Any]]:
        """The indices, from the user's own sampler."""
        if self.generator is not None:  # as DataLoader does, so that the order is plain PyTorch's
            torch.empty((), dtype=torch.int64).random_(generator=self.generator)
        reseed(*place, 3)
        for number, batch in enumerate(self.batch_sampler or ()):
            if number == 0:
                self.order = zlib.crc32(repr(list(batch)).encode())
            yield list(batch)
            if self.stateful:
                reseed(*place, number, 3)

    def turns(self, place: Place, cut: Cut, process: int, first_batch: int = 0) -> Iterator[tuple[Turn, Any]]:
        """This process's part of one iteration, with the collated samples."""
        batches, length = self.batches(place), len(self)
        planned: collections.deque[Turn] = collections.deque()  # the samples are fetched ahead of their turn

        def requests() -> Iterator[Request]:
            for batch_number, batch in itertools.islice(enumerate(batches), first_batch, None):
                (passes, real), turns = cut.passes(len(batch)), cut.turns(len(batch))
                for number, each in enumerate(passes):
                    if number % cut.processes == process:
                        last = number // cut.processes == turns - 1
                        planned.append(Turn(batch, batch_number, each, number, real, turns, last))
                    yield Request(batch, each.offsets, (*place, batch_number))

        self.requests.upcoming, done = requests(), first_batch
        try:
            for samples in self.shard:
                turn = planned.popleft()
                done += turn.last
                yield turn, samples
        finally:
            self.shard.end()  # or after a `break` Accelerate takes it to be still running
            if self.stateful:  # so that its state does not depend on how far ahead the workers were
                collections.deque(batches, maxlen=0)
        require_whole(self.dataset, done, length)


def require_whole(dataset: Any, batches: int, expected: int) -> None:
    if batches != expected:
        name = type(getattr(dataset, "dataset", dataset)).__name__
        raise UserError(
            f"the loader of the data set {name} gave {batches:,} batches, but its length is {expected:,}. "
            "Did __getitem__ or collate_fn raise StopIteration, or is the sampler's __len__ wrong?"
        )


def refuse_unsuitable(source: DataLoader) -> None:
    name = type(source.dataset).__name__
    if isinstance(source.dataset, IterableDataset):
        raise UserError(
            f"the data set {name} is iterable, so a batch cannot be divided or looked up again. Give it __len__ and "
            "__getitem__ (with `datasets`, load it without streaming=True), or, to evaluate, leave it unprepared."
        )
    if source.batch_sampler is None:
        raise UserError(f"the loader of {name} has batch_size=None. Give it a batch_size or a batch_sampler to divide.")
    sampler = source.batch_sampler.sampler if isinstance(source.batch_sampler, BatchSampler) else None
    if isinstance(sampler, DistributedSampler):
        raise UserError(f"the loader of {name} has a DistributedSampler. Use shuffle=True: `prepare` divides batches.")


def unchanged(batch: Any) -> Any:
    return batch
