"""Keeps released import paths working: each gives the very module that has since moved."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "common.checkpoint": "common.run._checkpoint",
    "common.journal": "common.run._history",
    "common.meetings": "common.run._meetings",
    "common.report": "common.run._report",
    "common.run_folder": "common.run._folder",
    "common.files": "common._system.files",
    "common.machine": "common._system.machine",
    "common.progress": "common._system.progress",
    "common.stopping": "common._system.signals",
    "common.together": "common._system.leader",
    "common.data.classification": "common.data._images.reader",
    "common.data.pictures": "common.data._images.pictures",
    "common.data.torchvision_folders": "common.data._images.torchvision_folders",
    "common.data.segmentation": "common.data._masks.reader",
    "common.data.masks": "common.data._masks.ids",
    "common.data.tabular": "common.data._tables.reader",
    "common.data.tables": "common.data._tables.cells",
    "common.data.numbers": "common.data._tables.numbers",
}


class OldPaths:
    """A finder and loader for `sys.meta_path`."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
