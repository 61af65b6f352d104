"""A prepared loader. Every process draws the same batches from the user's sampler, and fetches only its own share."""

import collections
import itertools
import multiprocessing
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from accelerate import PartialState
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from ..errors import UserError
from ..processes.workers import obey_only_parent
from . import randomness
from .micro_batches import MicroBatch, Splitter
from .randomness import SeedKey, reseed, watching_for_draws

KEPT_SETTINGS = ("num_workers", "pin_memory", "timeout", "prefetch_factor", "persistent_workers")
MOST_DRAWN_AHEAD = 10_000  # batches of a loop that was left: a sampler may be all but endless


class Request(NamedTuple):
    batch: list[Any]
    offsets: list[int]
    loop: SeedKey
    batch_number: int


class Fetcher:
    """Stands for the user's data set. A sample's random numbers follow its place in the batch, not its process."""

    def __init__(self, source: DataLoader) -> None:
        self.dataset: Any = source.dataset
        self.collate = source.collate_fn
        self.start_worker = source.worker_init_fn
        self.draws = False

    def __getitems__(self, request: Request) -> Any:
        indices = [request.batch[offset] for offset in request.offsets]
        if getattr(self.dataset, "seeds_itself", False):
            return self.collate(self.fetch(indices))
        if not self.draws:  # seeding each sample is slow, so it waits until a draw has been seen
            place = randomness.sample(request.loop, request.batch_number, request.offsets[0])
            batch, self.draws = watching_for_draws(lambda: self.collate(self.fetch(indices)), place)
            if not self.draws:
                return batch
        samples = []
        for index, offset in zip(indices, request.offsets):
            reseed(*randomness.sample(request.loop, request.batch_number, offset))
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


class Shard:
    """Accelerate's loader, which deals out the requests that are put into `upcoming`. It serves one loop at a time."""

    def __init__(self, source: DataLoader, fetcher: Fetcher, device: torch.device | None) -> None:
        self.upcoming: Iterator[Request] = iter(())
        self.generator = torch.Generator()  # the workers' seeds are drawn from it
        # A stop signal would kill a fork server, and the workers with it, before the save.
        start_method = multiprocessing.get_start_method(allow_none=True)
        if sys.platform == "linux" and start_method != "spawn":
            start_method = "fork"
        state = PartialState()
        # As Accelerate's `prepare_data_loader` would make it, which first imports `datasets` for over a second.
        self.loader = DataLoaderShard(
            fetcher,
            device,
            batch_sampler=BatchSamplerShard(self, state.num_processes, state.process_index, even_batches=False),
            _non_blocking=state.device.type != "cpu",  # private: Accelerate passes its public option on under this name
            collate_fn=unchanged,
            worker_init_fn=fetcher.in_worker,
            multiprocessing_context=(source.multiprocessing_context or start_method) if source.num_workers else None,
            generator=self.generator,
            **{name: getattr(source, name) for name in KEPT_SETTINGS},
        )

    def __iter__(self) -> Iterator[Request]:
        return self.upcoming


class Loader(DataLoader):
    """Has the attributes of the user's loader."""

    def __init__(
        self, source: DataLoader, device: torch.device | None, iterate: Callable[["Loader"], Iterator[Any]]
    ) -> None:
        refuse_unsuitable(source)
        vars(self).update(vars(source))
        self.iterate = iterate
        self.fetcher = Fetcher(source)
        self.new_shard = lambda: Shard(source, self.fetcher, device)
        self.idle_shards = [self.new_shard()]
        self.order = 0  # a checksum of the latest loop's first batch, which the processes compare
        self.evaluation_splitter: Splitter | None = None  # once it is known to be no training loader
        self.outran_length = False  # an evaluation loop over it has had several micro-batches for a batch

        samplers = [self.batch_sampler, getattr(self.batch_sampler, "sampler", None)]
        own_generator = any(getattr(each, "generator", None) for each in [self, *samplers])
        from_torch = all(type(each).__module__.startswith("torch.") for each in samplers)
        # Such a sampler may draw at any time, and its next order may depend on the earlier ones.
        self.stateful = (own_generator or not from_torch) and not getattr(self.dataset, "seeds_itself", False)

    def __iter__(self) -> Any:
        return self.iterate(self)

    def __len__(self) -> int:
        """The batches of a training loader, and how often the body of a loop over any other runs."""
        splitter = self.evaluation_splitter
        if splitter and splitter.limit and isinstance(self.batch_sampler, BatchSampler):
            whole, rest = divmod(len(self.batch_sampler.sampler), self.batch_sampler.batch_size)  # type: ignore[arg-type]
            short = 0 if self.batch_sampler.drop_last else splitter.per_process(rest)
            return whole * splitter.per_process(self.batch_sampler.batch_size) + short
        if splitter and self.outran_length:
            raise UserError(
                "micro_batch splits this loader's batches, so its loop runs more than len(loader) times, and a sum "
                "divided by len(loader) is too large. Gather one value per sample, and take their mean."
            )
        return self.length

    @property
    def length(self) -> int:
        return super().__len__()

    @property
    def total_batch_size(self) -> int | None:
        return getattr(self.batch_sampler, "batch_size", None)

    def set_epoch(self, epoch: int) -> None:
        for each in self.batch_sampler, getattr(self.batch_sampler, "sampler", None), self.dataset:
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    def batches(self, loop: SeedKey) -> Iterator[list[Any]]:
        """The indices, from the user's own sampler."""
        if self.generator is not None:  # as DataLoader does, so that the order is plain PyTorch's
            torch.empty((), dtype=torch.int64).random_(generator=self.generator)
        reseed(*randomness.sample_order(loop))
        for number, batch in enumerate(self.batch_sampler or ()):
            if number == 0:
                self.order = zlib.crc32(repr(list(batch)).encode())
            yield list(batch)
            if self.stateful:
                reseed(*randomness.sample_order(loop, number))

    def micro_batches(
        self,
        order: SeedKey,
        noise: SeedKey,
        splitter: Splitter,
        rank: int,
        first_batch: int,
        note_cut: Callable[[int], None],
    ) -> Iterator[tuple[MicroBatch, Any]]:
        """This process's share of one loop, with the collated samples. The places seed the sampler and the samples."""
        batches = enumerate(self.batches(order))
        planned: collections.deque[MicroBatch] = collections.deque()  # the samples are fetched ahead

        def requests() -> Iterator[Request]:
            for batch_number, batch in itertools.islice(batches, first_batch, None):
                parts, real = splitter.split(len(batch))
                per_process = splitter.per_process(len(batch))
                for number, part in enumerate(parts):
                    if number % splitter.processes == rank:
                        first = number < splitter.processes
                        last = number // splitter.processes == per_process - 1
                        planned.append(MicroBatch(batch, batch_number, part, number, real, per_process, first, last))
                    yield Request(batch, part.offsets, noise, batch_number)

        shard = self.idle_shards.pop() if self.idle_shards else self.new_shard()
        shard.upcoming = requests()
        shard.generator.manual_seed(randomness.hashed(randomness.loader_workers(noise, rank)))
        done = first_batch
        try:
            for samples in shard.loader:
                micro_batch = planned.popleft()
                done += micro_batch.last
                yield micro_batch, samples
        finally:
            shard.loader.end()  # or after a `break` Accelerate takes it to be still running
            self.idle_shards.append(shard)
            if self.stateful:  # so that its state does not depend on how far ahead the workers were
                draw_until(batches, done + MOST_DRAWN_AHEAD)
                if done + MOST_DRAWN_AHEAD < self.length:
                    note_cut(done + MOST_DRAWN_AHEAD)
        require_whole(self.dataset, done, self.length)


def draw_until(batches: Iterator[tuple[int, Any]], last: float) -> None:
    for number, _ in batches:
        if number >= last:
            break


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
