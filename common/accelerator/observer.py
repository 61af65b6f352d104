"""The one hook through which another program watches a run. verify.py uses it.

Event          Details             When
"settings"     settings, changes   an accelerator is being made, and takes what is put into `changes`
"began"        run                 `epochs()` has restored the run
"micro-batch"  micro_batch         the body of the training loop is about to run
"backward"     loss                `accelerator.backward` was called
"update"                           the body has run for an update's last micro-batch
"batch loop"                       the training loop of an epoch has ended
"evaluation batch", micro_batch    the body of any other loop over a prepared loader is about to run
"logged"       row, split          `accelerator.log` was called
"saved"                            a checkpoint's files are written
"finished"                         `end_training` has written the results
"""

from collections.abc import Callable
from typing import Any

observers: list[Callable[..., None]] = []


def notify(event: str, **details: Any) -> None:
    for observer in observers:
        observer(event, **details)
