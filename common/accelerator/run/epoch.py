"""One epoch: the code before its loop over the batches, that loop, and the code after it.

The first loop with gradients over the training loader is the training loop. One that is left before any backward pass
was only a look at a batch, and the next one takes its place.
"""

import contextlib
import enum
import json
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from ..batches import randomness
from ..batches.loader import Loader
from ..batches.micro_batches import MicroBatch
from ..errors import UserError
from ..observer import notify
from ..processes.watch import watch
from ..saving.packing import AT_BATCH_LOOP
from ..settings import CONTINUE
from ..steps.gradients import has_compiled
from . import counting
from .resuming import MidEpochResume

if TYPE_CHECKING:
    from .run import Run

COUNT_YOURSELF = "Loop over the loader itself, and end by `break` under enumerate, or by epochs(max_updates=)."


class Stage(enum.Enum):
    OPENING = enum.auto()
    STEPS = enum.auto()
    CLOSING = enum.auto()


class Epoch:
    def __init__(self, run: "Run", number: int, resume: MidEpochResume | None) -> None:
        self.run = run
        self.number = number
        self.resume = resume  # if the epoch was resumed, until its first backward pass
        self.stage = Stage.OPENING
        self.first_batch = run.position.batches_in_epoch
        self.batches_before = run.position.batches
        self.has_trained = False
        self.bodies = 0  # that its training loop has begun
        self.trained_body = 0  # the latest of them to call `backward`
        self.is_over = False  # the script has asked for the next epoch
        self.key = f"breaks in run {run.number}, epoch {run.position.epochs}"
        self.was_cut_off = False  # the script has kept the iterator, with batches left in it
        self.training_loop: Any = lambda: None  # a weak reference, so that a `break` closes the loop at once
        self.patched_enumerate = contextlib.ExitStack()
        self.modes: list[bool] = []  # of the models, as the current body began or last called `backward`

    def open(self) -> None:
        run = self.run
        position = run.position
        if self.resume:
            self.patched_enumerate = counting.patch_enumerate()
        else:
            position.groups_at_opening = [len(each.param_groups) for each in run.state.optimizers]
            position.samplings_at_opening = len(position.samplings)
        watch.find_divergence = self.find_divergence
        run.loader.set_epoch(position.epochs)
        run.reseed(randomness.epoch_opening(run.prepared.seed, position.epochs))

    @property
    def repeats_opening(self) -> bool:
        """What the script logs now is in the log already."""
        return bool(self.resume and not self.resume.restorations)

    def would_train(self, loader: Loader) -> bool:
        return self.stage is Stage.OPENING and loader is self.run.loader and torch.is_grad_enabled()

    def start_training_loop(self) -> Iterator[Any]:
        if not self.resume:
            return self.whole_loop()
        splitter = self.run.splitter()
        return counting.Resumed(self.whole_loop(), self.first_batch * max(1, splitter.per_process(splitter.usual_size)))

    def whole_loop(self) -> Iterator[Any]:
        loop: Any = self.train()
        self.training_loop = weakref.ref(loop)
        try:
            for batch in loop:  # noqa: UP028
                yield batch
        finally:
            if not loop.gi_running:  # as it closes, it may let go of the last frame that held this iterator
                loop.close()
        if self.was_cut_off:
            raise UserError(
                "an iterator over the training loader was kept from one epoch to the next, as by next(cycle(loader)), "
                "so every epoch would begin with the same batches. Write `for epoch in accelerator.epochs(loader, "
                "epochs, max_updates=steps): for batch in loader:`, and accumulate with gradient_accumulation_steps."
            )

    def train(self) -> Iterator[Any]:
        run = self.run
        run.evaluations.require_shared()  # a resume's own collectives would hide it from the first step
        position = run.position
        position.batches_in_epoch = self.first_batch  # a look may have moved them
        position.batches = self.batches_before
        if self.resume and (wrapper := counting.wrapper_with_a_place()):
            raise UserError(
                f"the checkpoint is from within an epoch, and {wrapper} would begin that epoch anew. {COUNT_YOURSELF} "
                f"Then go on by setting {CONTINUE} to the run's folder."
            )
        if self.resume:
            self.resume.restore()
        run.variables.begin_batches(is_resumed=bool(self.resume))
        if self.resume:
            run.after_restoring()
        run.steps.gradients.begin_epoch()
        run.rank_sync.restart_clock()
        self.stage = Stage.STEPS
        self.bodies = 0
        exhausted = False
        try:
            if not run.length.is_last_step(position):
                yield from self.steps()
            exhausted = True
        finally:  # also after a `break` or an exception, which look the same from here
            if run.steps.micro_step and run.steps.micro_step.backwards:
                position.batches += 1
                notify("update")
            if self.has_trained and not exhausted:
                self.post_break("batches")
            self.stage = Stage.CLOSING if exhausted or self.has_trained else Stage.OPENING
            run.steps.leave_batch_loop()
            run.variables.end_batches()
            run.reseed(randomness.epoch_closing(run.prepared.seed, position.epochs))
            notify("batch loop")

    def steps(self) -> Iterator[Any]:
        run = self.run
        position = run.position
        splitter = run.splitter()
        place = randomness.training_loop(run.prepared.seed, position.epochs)
        with run.prepared.micro_batches(run.loader, place, place, splitter, self.first_batch) as micro_batches:
            for micro_batch, batch in micro_batches:
                self.begin_body(micro_batch)
                with self.eager_if(len(micro_batch.batch) < splitter.usual_size):
                    yield batch
                run.steps.end_micro_batch()
                watch.note_progress()
                if micro_batch.last:
                    run.after_batch(len(micro_batch.batch))
                    if run.length.is_last_step(position):
                        break

    def begin_body(self, micro_batch: MicroBatch) -> None:
        run = self.run
        self.bodies += 1
        done = micro_batch.batch_number + 1
        ends_accumulation = done % run.length.accumulation == 0 or done == run.length.batches_per_epoch
        run.steps.begin_micro_batch(micro_batch, micro_batch.last and ends_accumulation)
        run.evaluations.begin_step(micro_batch)
        self.note_modes()
        run.reseed(randomness.training_body(run.prepared.seed, run.position.batches, micro_batch.number))
        notify("micro-batch", micro_batch=micro_batch)

    def note_backward(self) -> None:
        self.has_trained = True
        self.trained_body = self.bodies
        self.resume = None
        self.patched_enumerate.close()
        self.run.variables.stored = None
        self.note_modes()

    def note_modes(self) -> None:
        self.modes = [model.training for model in self.run.state.models]

    @property
    def switched_to_evaluation_mode(self) -> bool:
        return any(trained and not model.training for trained, model in zip(self.modes, self.run.state.models))

    def eager_if(self, short: bool) -> contextlib.AbstractContextManager[Any]:
        """Running an epoch's short last batch eagerly saves compiling the model again.

        Not on a GPU, where it may not fit: flex_attention then builds all its scores, and CUDA graphs keep their pool.
        """
        if short and has_compiled() and self.run.prepared.device.type == "cpu":
            return torch.compiler.set_stance("force_eager")
        return contextlib.nullcontext()

    def post_break(self, loop: str) -> None:
        """The others may be waiting in another collective, which would never tell them."""
        watch.post(self.key, json.dumps([watch.rank, loop, self.progress]))

    @property
    def progress(self) -> list[int]:
        """A `break` may come before or after a body's `backward`."""
        return [self.bodies, self.trained_body] if self.has_trained else [0, 0]

    def find_divergence(self) -> str | None:
        """Whether this process has gone on in a loop that another has left. The watch's thread asks."""
        for rank, loop, progress in map(json.loads, watch.notes(self.key)):
            if self.progress > progress or (loop == "epochs" and self.is_over):
                return (
                    f"process {rank} left the loop over the {loop}, by `break` or an error, and process {watch.rank} "
                    "went on. All must decide alike: gather the score that decides, with gather_for_metrics."
                )
        return None

    def leave(self) -> None:
        if loop := self.training_loop():  # the script has kept the iterator
            batches_left = self.run.length.batches_per_epoch - self.run.position.batches_in_epoch - 1
            self.was_cut_off = self.stage is Stage.STEPS and self.has_trained and batches_left > 0
            loop.close()
        if self.resume and self.repeats_opening:
            self.resume.restore()
            self.run.variables.restore(AT_BATCH_LOOP)
        self.resume = None
