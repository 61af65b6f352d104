"""Ways to run the scripts: in this process, through the real launcher, or many in one process group."""

import contextlib
import importlib
import json
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parents[1]
CONFIGS = ROOT / "accelerate_configs"
ACCELERATE = [sys.executable, "-m", "accelerate.commands.accelerate_cli"]
LAUNCH = [sys.executable, "-m", "accelerate.commands.launch"]  # without the other commands' imports
AUGMENTED = "--flip --shift 0.1 --zoom 0.2 --jitter 0.2 --erase 0.2 --schedule cosine --warmup 0.2"


def script(name):
    return importlib.import_module(f"common.scripts.{name}") if isinstance(name, str) else name


def words(*parts):
    """Strings are split at spaces; paths and numbers are one word each."""
    return [word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])]


def parse(name, *flags):
    """Under the reference recipe unless another is named: those for one's own data download weights."""
    module = script(name)
    return module.parse_args(words("--recipe reference" * hasattr(module, "RECIPES"), *flags))


def without_recipes_share(args):
    """So that a validation split is held out only where nothing else can be scored."""
    if "val_fraction" not in args.given:
        args.val_fraction = None
    return args


def train(name, folder, *flags, draw=False):
    """Drawing the report takes longer than most of these runs, so it is left out unless asked for."""
    module = script(name)
    with (
        contextlib.nullcontext()
        if draw
        else mock.patch("common.accelerator.display.report.draw_report", return_value=b"")
    ):
        module.main(parse(module, "--output-dir", folder, *flags))
    return results(folder) if (folder / "results.json").exists() else None


def refusal(function, *arguments):
    try:
        function(*arguments)
    except SystemExit as error:
        return error.message
    raise AssertionError("it was not refused")


def refused(name, folder, *flags):
    try:
        train(name, folder, *flags)
    except SystemExit as error:
        return error.message


def predict(run, source, output, *flags):
    script("predict").main(parse("predict", run, source, "--output", output, *flags))


def launch_command(processes, *rest):
    config = CONFIGS / ("cpu.yaml" if processes > 1 else "single_gpu.yaml")
    return [*LAUNCH, *words("--config_file", config, "--num_processes", processes, *rest)]


def run_in_groups(job, root, sizes):
    """Calls the `main` of a module here in one real process group of each size."""
    run([sys.executable, *words(ROOT / "tests" / "groups.py", job, root, *sizes)], root / "groups.log")


def script_file(name):
    return ROOT / "scripts" / f"{name}.py"


class Job:
    """A command in the background. Leaving the `with` block kills whatever is left of it."""

    def __init__(self, command, log, **options):
        self.log, self.seen = Path(log), set()
        with self.log.open("w") as file:
            self.process = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.workers(), self.process]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return self.log.read_text()

    def workers(self):
        with contextlib.suppress(psutil.Error):
            self.seen |= set(self.process.children(recursive=True))
        return sorted(self.seen, key=lambda process: process.pid)

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output, self.output
        self.workers()

    def finish(self, timeout=600):
        return self.process.wait(timeout)


def run(command, log, status=0, **options):
    with Job(command, log, **options) as job:
        assert job.finish() == status, job.output
    return job.output


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def results(folder):
    return json.loads((folder / "results.json").read_text())


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def checkpoint_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step-*"))


def weight_gap(first, second):
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (first, second))
    assert ours.keys() == theirs.keys()
    return torch.stack([(ours[name].double() - theirs[name]).abs().max() for name in ours]).max().item()


def rewind(source, copy, step):
    """A copy of a run as a kill just after the checkpoint of `step` would have left it, with a torn log."""

    def later(folder, names):
        return [name for name in names if name == "results.json" or (name.startswith("step-") and int(name[5:]) > step)]

    shutil.copytree(source, copy, ignore=later)
    (copy / "model.safetensors").unlink()
    with (copy / "metrics.jsonl").open("a") as log:
        log.write('{"step": 99')
    assert checkpoint_steps(copy)[-1] == step
    return copy
