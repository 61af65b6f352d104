import gc
import importlib.util
import os
import sys
import tempfile

import pytest

# Before anything imports torch: these tests are about CPUs, and test_gpu.py restores the GPUs for its launches.
os.environ["GPUS_FOR_TESTS"] = os.environ.get("CUDA_VISIBLE_DEVICES", "all")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side

pytest.register_assert_rewrite("helpers")


@pytest.fixture(scope="session", autouse=True)
def private_caches():
    gc.freeze()  # or each collection walks the imports' objects
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("DDP_RECIPES_CACHE", f"{folder}/cache")
        patch.setenv("HF_HOME", f"{folder}/huggingface")  # also hides the developer's `accelerate config`
        patch.setattr(sys, "argv", [__file__])  # a script file, which pytest's workers lack
        # A test that dies after a checkpoint expects it to be whole, whatever else keeps the disk busy.
        patch.setattr("common.accelerator.record.saver.BRIEF_SECONDS", 60)
        yield


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Imports a copy of a script, with replacements or with more code at its end."""
    monkeypatch.syspath_prepend(tmp_path / "code")

    def load(source, *replacements, more=""):
        text = source.read_text()
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new)
        (path := tmp_path / "code" / source.name).parent.mkdir(exist_ok=True)
        path.write_text(text + more)
        module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(path.stem, path))
        exec(compile(text + more, path, "exec"), vars(module))
        monkeypatch.setitem(sys.modules, path.stem, module)
        return module

    return load


@pytest.fixture(autouse=True)
def no_run_left_open():
    """At exit, a run that has no results would fail the whole process."""
    yield
    if module := sys.modules.get("common.accelerator.run.run"):
        if module.Run.open_run:
            module.Run.open_run.close()
        module.Run.abandoned.clear()
        module.lookup.Launch.finished.clear()


@pytest.fixture
def in_tmp_path_without_reports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("common.accelerator.display.report.draw_report", lambda *_: b"")


@pytest.fixture(autouse=True)
def without_other_tests_globals(request, monkeypatch):
    """They would all count as the script's own, and be read in every epoch."""
    if variables := sys.modules.get("common.accelerator.saving.variables"):
        is_ignored = variables.Variables.is_ignored
        others = {name for name in sys.modules if name.startswith("test_")} - {request.module.__name__}
        monkeypatch.setattr(
            variables.Variables, "is_ignored", lambda self, name: name in others or is_ignored(self, name)
        )
