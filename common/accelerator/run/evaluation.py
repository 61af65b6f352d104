"""Evaluation loops: any loop over a prepared loader but an epoch's training loop. They may be nested anywhere."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..batches import randomness
from ..batches.loader import Loader
from ..batches.micro_batches import MicroBatch, Splitter
from ..errors import UserError
from ..observer import notify
from ..processes.watch import watch
from .prepared import Prepared


@dataclass(eq=False)
class Evaluation:
    loader: Loader
    micro_batch: MicroBatch | None = None
    has_padding: bool = False


class Evaluations:
    """The loops that are open, the innermost last."""

    def __init__(self, prepared: Prepared) -> None:
        self.prepared = prepared
        self.stack: list[Evaluation] = []
        self.ungathered: Evaluation | None = None  # the latest, until something is gathered
        self.completed = 0  # since the last sync

    def iterate(self, loader: Loader) -> Iterator[Any]:
        prepared = self.prepared
        position = prepared.position
        updates = position.updates
        order = randomness.evaluation_loop(prepared.seed, updates, position.readings)
        noise = order
        position.readings += 1
        if seeds := randomness.seeds_set_since():
            order = randomness.seeded_evaluation_loop(prepared.seed)  # a script may seed each rank in its own way
            noise = randomness.seeded_evaluation_loop(*seeds)
        limit = getattr(loader, "micro_batch", prepared.settings.micro_batch)
        splitter = Splitter(prepared.processes, limit, bitwise=prepared.settings.bitwise)

        evaluation = Evaluation(loader)
        self.ungathered = evaluation
        notify("evaluation")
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
                        "can be resumed. Join the data sets in one, whose samples hold a part of each."
                    )
                self.enter(evaluation, micro_batch)
                micro_step = randomness.evaluation_body(noise, micro_batch.batch_number, micro_batch.number)
                randomness.reseed(*micro_step, device=prepared.device)
                yield batch
        self.completed += 1

    def enter(self, evaluation: Evaluation, micro_batch: MicroBatch) -> None:
        evaluation.micro_batch = micro_batch
        evaluation.has_padding |= micro_batch.real < micro_batch.per_process * self.prepared.processes
        self.leave(evaluation)
        self.stack.append(evaluation)
        if not micro_batch.first:
            evaluation.loader.outruns_length = True
            evaluation.loader.warn_if_length_misleads()
        watch.note_progress()

    def leave(self, evaluation: Evaluation) -> None:
        if evaluation in self.stack:
            self.stack.remove(evaluation)
