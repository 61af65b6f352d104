"""`common.machine`."""

from common._core.processes.machine import *  # noqa: F403
from common._core.processes.machine import bfloat16_hint

_bfloat16_hint = bfloat16_hint
