"""`Accelerator`, and with it every guarantee. This package imports nothing else of ours.

The rest of `common` uses only the names below. Each is imported on first use, so that --help need not wait for torch.
"""

import importlib
from typing import Any

from .processes import machine  # noqa: F401  (notes the launcher's process id, before the slow imports)

EXPORTS = {
    "accelerator": ["Accelerator"],
    "console": ["Progress", "cell", "say", "table"],
    "display.report": ["as_png", "bars", "draw_report"],
    "display.summary": ["score_lines"],
    "errors": ["MOST_LISTED", "UserError", "a_few", "first_to_say", "printable", "refuse_if_any", "warn"],
    "processes.group": ["on_main", "once_per_machine"],
    "processes.launch": ["join_processes", "local_processes", "tune_gpus"],
    "processes.machine": ["available_cores", "bfloat16_hint", "processor_has"],
    "processes.workers": ["end_with_parent", "obey_only_parent"],
    "code": ["edited"],
    "record.lookup": ["is_other_command", "named_run", "with_continued_folder"],
    "record.merging": ["is_timing"],
    "record.metrics_log": ["UNTIMED_STEPS", "Scores"],
    "secrets": ["HIDDEN"],
    "record.stored": ["check_model", "read_card", "read_weights"],
    "saving.checksums": ["tensor_checksum"],
    "saving.state": ["fingerprint", "weights_fingerprint"],
    "files": ["as_json", "checksum", "read_json", "write_whole", "writing"],
    "saving.lock": ["Lock"],
    "saving.precision": ["as_saved", "full_float32"],
    "saving.variables": ["saved_values"],
    "settings": ["CONTINUE", "Settings"],
}


def __getattr__(name: str) -> Any:
    for module, names in EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(name)
