"""Keeps released import paths working: each gives the module that has its names now."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

OLD_PATHS = {
    "_core.saving.files": "files _system.files",
    "_core.display.console": "progress _system.progress",
    "_core.processes.group": "together _system.leader",
    "_released.machine": "machine _system.machine",
    "_released.launch": "launch",
    "_released.run": "run",
    "_released.datasets": "data._datasets",
    "_released.folder": "checkpoint run_folder",
    "_released.parts": "journal meetings stopping",
    "_released.scoring": "report run._report run._stored run._evaluation _system.drawing",
    "_released.images": "data.classification",
    "_released.masks": "data.segmentation",
    "_released.tables": "data.tabular data.tables data.numbers data._tables.cells data._tables.columns "
    "data._tables.numbers",
    "data._images.pictures": "data.pictures",
    "data._images.torchvision_folders": "data.torchvision_folders",
    "data._masks.ids": "data.masks",
}
MOVED = {f"common.{old}": f"common.{new}" for new, paths in OLD_PATHS.items() for old in paths.split()}
PROGRAMS = {"common.scripts.template": "template.py", "common._trial": "trial.py"}
EMPTY_PACKAGES = ("common._system", "common.data._tables")
SCRIPTS = {f"common.scripts.{name}" for name in ("cifar100", "fashion_mnist", "segmentation", "regression", "verify")}


class WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        importlib.import_module("common._released.script_names").add_to(module)


class OldPaths:
    """A finder and loader for `sys.meta_path`."""

    def find_spec(self, name: str, path: Any = None, *_: object) -> ModuleSpec | None:
        if name in PROGRAMS:  # by their files, so that `-m` can run them
            return importlib.util.spec_from_file_location(name, Path(__file__).parent / "_released" / PROGRAMS[name])
        if name in SCRIPTS and (spec := PathFinder.find_spec(name, path)):
            spec.loader = WithOldNames(name, str(spec.origin))
            return spec
        known = name in MOVED or name in EMPTY_PACKAGES
        return ModuleSpec(name, self, is_package=name in EMPTY_PACKAGES) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MOVED:
            sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
