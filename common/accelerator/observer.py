"""The one hook through which another program watches a run. verify.py uses it.

Event          Details             When
"settings"     settings, changes   an accelerator is being made, and takes what is put into `changes`
"began"        run                 `epochs()` has restored the run
"micro-batch"  run                 the body of the training loop is about to run
"backward"     loss                `accelerator.backward` was called
"batch loop"   run                 the training loop of an epoch has ended
"update"       run                 the body has run for an update's last micro-batch
"evaluation"   evaluations         a loop over a prepared loader begins, other than the training loop
"evaluation batch", micro_batch    the body of such a loop is about to run
"gathered"     value               a gather returns
"logged"       values, split       `accelerator.log` was called
"saved"        run                 a checkpoint's files are written
"finished"     run                 `end_training` has written the results
"""

from collections.abc import Callable
from typing import Any

observers: list[Callable[..., None]] = []


def notify(event: str, **details: Any) -> None:
    for observer in observers:
        observer(event, **details)
