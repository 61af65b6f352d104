"""The output folder, which only the first process touches: who may use it, and what a run leaves there."""

import contextlib
import json
import time
from argparse import Namespace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import safetensors
from torch import nn

from common import options
from common._system.files import as_json, lock, write_whole
from common.data import Data
from common.errors import UserError, refuse_if_any
from common.run import _checkpoint as checkpoint

LOCK_PATIENCE_SECONDS = 5  # the workers of a killed launcher may still be saving
LIBRARIES = ("ddp-recipes", "torch", "torchvision", "accelerate", "datasets", "numpy", "pillow")


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.checkpoints = self.path / "checkpoints"

    def claim(self) -> tuple[checkpoint.Checkpoint | None, dict[str, Any] | None]:
        """Locks the folder, and returns its newest checkpoint and its results, where it has them."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock_file = (self.path / ".lock").open("a")
        except OSError as error:
            raise UserError(f"cannot write to {self.path}: {error.strerror}. Choose another --output-dir.") from None
        deadline = time.monotonic() + LOCK_PATIENCE_SECONDS
        while not lock(self.lock_file, wait=False):
            if time.monotonic() > deadline:
                raise UserError(f"{self.path} is in use by another job. Wait for it, or choose another --output-dir.")
            time.sleep(0.1)
        results = self._read_results()
        try:
            return checkpoint.load_newest(self.checkpoints), results
        except UserError:
            if results is None:
                raise
            return None, results

    def release(self) -> None:
        self.lock_file.close()

    def _read_results(self) -> dict[str, Any] | None:
        path = self.path / "results.json"
        try:
            results = json.loads(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            results = None
        if not (isinstance(results, dict) and "data_digest" in results):
            raise UserError(f"{path} is damaged or is not ours. Move it away, or choose another --output-dir.")
        return results

    def refuse_contradictions(self, earlier: dict[str, Any], args: Namespace, data: Data, processes: int) -> None:
        """`earlier` is the progress in a checkpoint, or the results of a finished run."""
        free = {"data", "batch_size", "global_batch_size", *options.LENGTH}
        ours = {name: value for name, value in options.experiment(args).items() if name not in free}
        found = options.differences(ours, earlier["options"], "in that run")
        same_batch_flag = args.batch_size == earlier["options"]["batch_size"]
        batch = args.global_batch_size or (None if same_batch_flag else args.batch_size * processes)
        if batch not in (None, earlier["global_batch_size"]):
            flag = "--global-batch-size" if args.global_batch_size else f"--batch-size × {processes} processes"
            found.append(f"{flag} is {batch}, but the global batch is {earlier['global_batch_size']} in that run")
        if data.digest != earlier["data_digest"]:
            found.append(f"--data {data.source} gives other samples than {earlier['data']} gave in that run")
        refuse_if_any(found, f"{self.path} holds a different run. Repeat its command, or choose another --output-dir:")

    def begin(self, history: list[dict[str, Any]]) -> None:
        """Takes the folder back to where the checkpoint was saved."""
        (self.path / "results.json").unlink(missing_ok=True)
        write_whole(self.path / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in history).encode())

    def append(self, rows: list[dict[str, Any]]) -> None:
        path = self.path / "metrics.jsonl"
        try:
            with path.open("a") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}. Make room, then run the command again.") from None

    def keep_if_best(self, network: nn.Module, step: int, merit: float, first: bool) -> None:
        """The file carries its own score, so it and the score cannot part in a kill."""
        path = self.path / "best.safetensors"
        with contextlib.suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "pt") as best:
            if not first and float(best.metadata()["merit"]) >= merit:
                return
        write_whole(path, checkpoint.weights_file(network, {"step": str(step), "merit": repr(merit)}))

    def finish(self, network: nn.Module, data: Data, results: dict[str, Any], picture: bytes) -> None:
        card = {"format_version": checkpoint.FORMAT_VERSION, "options": results["options"], "spec": data.spec}
        write_whole(self.path / "model.safetensors", checkpoint.weights_file(network))
        write_whole(self.path / "model.json", as_json(card))
        write_whole(self.path / "report.png", picture)
        if held_out := data.held_out_names():
            write_whole(self.path / "held_out.json", as_json(held_out))
        # Last, because its presence says that the run is complete.
        write_whole(self.path / "results.json", as_json(results | {"versions": _versions()}))


def _versions() -> dict[str, str | None]:
    def installed(name: str) -> str | None:
        try:
            return version(name)
        except ModuleNotFoundError:
            return None

    return {name: installed(name) for name in LIBRARIES}
