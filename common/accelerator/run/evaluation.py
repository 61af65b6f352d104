"""Evaluation loops: any loop over a prepared loader but an epoch's training loop. They may be nested anywhere."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..batches import randomness
from ..batches.loader import Loader
from ..batches.micro_batches import MicroBatch
from ..errors import TWO_STAGES, UserError
from ..observer import notify
from ..processes.exchange import collectives
from ..processes.watch import watch
from ..steps.prepared import Prepared

UNSHARED = (
    "a prepared loader was read, and nothing was gathered from it, so each process knows only its own share of the "
    "samples. Read it on every process, and gather one value per sample inside the loop: "
    "accelerator.gather_for_metrics(values). If each process writes its own output and there is no score, gather "
    "anything there, as accelerator.gather_for_metrics(1)."
)


@dataclass(eq=False)
class Evaluation:
    loader: Loader
    micro_batch: MicroBatch | None = None
    collectives_before: int = 0


class Evaluations:
    """The loops that are open, the innermost last."""

    completed_in_launch = 0  # no sync follows a script's last loops, so the processes compare this at exit
    newest: "Evaluations | None" = None  # of the accelerator that has last read a loader

    def __init__(self, prepared: Prepared) -> None:
        self.prepared = prepared
        self.stack: list[Evaluation] = []
        # That was more than a look at a batch, since the last training micro-batch began.
        self.latest: Evaluation | None = None
        self.has_padding = False  # the latest loop, for training too
        self.completed = 0  # since the last sync

    def iterate(self, loader: Loader) -> Iterator[Any]:
        try:
            yield from self.batches(loader)
        except (Exception, UserError):
            self.latest = None  # it has given no score, and the script may catch the error
            raise

    def batches(self, loader: Loader) -> Iterator[Any]:
        prepared = self.prepared
        position = prepared.position
        updates = position.updates
        order = randomness.evaluation_loop(prepared.seed, updates, position.readings)
        noise = order
        position.readings += 1
        if seeds := randomness.seeds_set_since():
            order = randomness.seeded_evaluation_loop(prepared.seed)  # a script may seed each rank in its own way
            noise = randomness.seeded_evaluation_loop(*seeds)
        splitter = prepared.evaluation_splitter(loader)

        evaluation = Evaluation(loader, collectives_before=collectives())
        if not self.stack:
            self.has_padding = False
        with contextlib.ExitStack() as cleanup:
            generators = contextlib.ExitStack()
            generators.enter_context(randomness.undisturbed(prepared.device))
            # An iterator that the script has kept may be closed at any later time.
            cleanup.callback(lambda: generators.close() if position.updates == updates else generators.pop_all())
            cleanup.callback(self.leave, evaluation)
            micro_batches = cleanup.enter_context(prepared.micro_batches(loader, order, noise, splitter))
            for micro_batch, batch in micro_batches:
                if position.updates != updates:
                    raise UserError(
                        "a second loader feeds the training steps, but only the one given to accelerator.epochs "
                        f"can be resumed. Join the data sets in one, whose samples hold a part of each. {TWO_STAGES}"
                    )
                self.enter(evaluation, micro_batch)
                if micro_batch.batch_number:  # the script may leave the loop early
                    self.note_read(evaluation)
                micro_step = randomness.evaluation_body(noise, micro_batch.batch_number, micro_batch.number)
                randomness.reseed(*micro_step, device=prepared.device)
                yield batch
        self.completed += 1
        Evaluations.completed_in_launch += 1
        self.note_read(evaluation)

    def note_read(self, evaluation: Evaluation) -> None:
        self.latest = evaluation
        Evaluations.newest = self

    @property
    def is_unshared(self) -> bool:
        """Whether the processes have each evaluated their share, and told each other nothing since."""
        return bool(self.latest and self.prepared.processes > 1 and self.latest.collectives_before == collectives())

    @contextlib.contextmanager
    def sharing_nothing(self) -> Iterator[None]:
        """For collectives that carry no score: a barrier, and the run's own."""
        was_unshared = self.is_unshared
        yield
        if was_unshared and self.latest:
            self.latest.collectives_before = collectives()

    def require_shared(self) -> None:
        if self.is_unshared:
            self.latest = None
            raise UserError(UNSHARED)

    def begin_step(self, micro_batch: MicroBatch) -> None:
        self.require_shared()
        self.stack.clear()  # iterators that the script has kept
        self.latest = None
        self.has_padding = self.is_padded(micro_batch)

    def is_padded(self, micro_batch: MicroBatch) -> bool:
        return micro_batch.real < micro_batch.per_process * self.prepared.processes

    def enter(self, evaluation: Evaluation, micro_batch: MicroBatch) -> None:
        evaluation.micro_batch = micro_batch
        self.has_padding |= self.is_padded(micro_batch)
        self.leave(evaluation)
        self.stack.append(evaluation)
        evaluation.loader.outran_length |= not micro_batch.first
        notify("evaluation batch", micro_batch=micro_batch)
        watch.note_progress()

    def leave(self, evaluation: Evaluation) -> None:
        if evaluation in self.stack:
            self.stack.remove(evaluation)
