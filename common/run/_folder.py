"""The output folder, which only the first process touches: who may use it, and what a run leaves there."""

import contextlib
import json
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import safetensors
from torch import nn

from common import options
from common._system.files import as_json, lock, write_whole
from common.data import Data
from common.errors import UserError, refuse_if_any, warn
from common.run import _checkpoint as checkpoint
from common.run._layers import Layers, describe
from common.run._origin import versions

_CARD = ("format_version", "options", "reading", "data_digest", "global_batch_size", "sources", "versions")
LOCK_PATIENCE_SECONDS = 5  # the workers of a killed launcher may still be saving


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
        results = None
        try:
            results = self._read_results()
            return checkpoint.load_newest(self.checkpoints), results
        except UserError:
            if results is None:
                self.release()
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
        free = {"data", "global_batch_size", *options.LENGTH}
        if not options._later_value(args, "bitwise"):
            free.add("batch_size")
        ours = {name: value for name, value in options.experiment(args).items() if name not in free}
        # A flag that the run did not know was at its default.
        found = options.differences(ours, options._origin(args)["later"] | earlier["options"], "in that run")
        same_batch_flag = args.batch_size == earlier["options"]["batch_size"]
        batch = args.global_batch_size or (None if same_batch_flag else args.batch_size * processes)
        if batch not in (None, earlier["global_batch_size"]):
            flag = "--global-batch-size" if args.global_batch_size else f"--batch-size × {processes} processes"
            found.append(f"{flag} is {batch}, but the global batch is {earlier['global_batch_size']} in that run")
        if data.digest != earlier["data_digest"]:
            found.append(f"--data {data.source} gives other samples than {earlier['data']} gave in that run")
        refuse_if_any(found, f"{self.path} holds a different run. Repeat its command, or choose another --output-dir:")
        if data.probe != earlier.get("data_probe"):
            warn(f"the data sets give other samples than they gave to the run in {self.path}. Have they changed?")

    def _read_history(self, progress: dict[str, Any]) -> list[dict[str, Any]]:
        """The log as it was when the checkpoint was saved, which is before its step's evaluation."""
        if "rows" in progress["journal"]:  # format 1
            return progress["journal"]["rows"]
        rows, path = [], self.path / "metrics.jsonl"
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError), path.open("rb") as file:
            for row in map(json.loads, file):
                if (row["step"], "split" in row) > (progress["steps"], False):
                    break
                rows.append(row)
        if len(rows) < progress["logged_rows"]:
            warn(f"{path} has lost {progress['logged_rows'] - len(rows):,} of its rows. The weights are not affected.")
        return rows

    def begin(self, history: list[dict[str, Any]]) -> None:
        """Takes the log back to where the checkpoint was saved. A finished result stays until there is a new one."""
        write_whole(self.path / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in history).encode())

    def _record_start(self, start: dict[str, Any], sources: dict[str, bytes]) -> None:
        """Adds to run.json, and keeps every version of the code."""
        for name, content in sources.items():
            copy = self.path / "source" / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            if copy.exists() and copy.read_bytes() != content:
                copy = copy.with_stem(f"{copy.stem}-{start['sources'][name]}")
            write_whole(copy, content)
        write_whole(self.path / "run.json", as_json({"starts": [*self._starts(), start]}))

    def _starts(self) -> list[dict[str, Any]]:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            return json.loads((self.path / "run.json").read_bytes())["starts"]
        return []

    def append(self, rows: list[dict[str, Any]]) -> None:
        path = self.path / "metrics.jsonl"
        try:
            with path.open("a") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}. Make room, then run the command again.") from None

    def keep_if_best(self, network: nn.Module, step: int, merit: float, first: bool) -> None:
        """The file carries its own score, so it and the score cannot part in a kill."""
        if first or not (kept := self._best()) or merit > kept["merit"]:
            metadata = {"step": str(step), "merit": repr(merit)}
            write_whole(self.path / "best.safetensors", checkpoint.weights_file(network, metadata))

    def _best(self) -> dict[str, float] | None:
        path = self.path / "best.safetensors"
        with contextlib.suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "pt") as best:
            return {"step": int(best.metadata()["step"]), "merit": float(best.metadata()["merit"])}
        return None

    def _best_step(self, recorded: float | None) -> float | None:
        if kept := self._best():
            return kept["step"]
        if recorded is not None:
            warn(
                f"{self.path / 'best.safetensors'} (step {recorded}) is lost. Only better weights will take its place."
            )
        return recorded

    def _describe(self, data: Data, identity: dict[str, Any], layers: Layers) -> None:
        """What prediction needs beside the weights."""
        card = {name: identity[name] for name in _CARD if name in identity}
        write_whole(self.path / "model.json", as_json(card | {"spec": data.spec, "layers": [layers]}))
        for name, content in ("held_out.json", data.held_out_names()), ("data.json", data.summary):
            if content:
                write_whole(self.path / name, as_json(content))

    def finish(
        self, network: nn.Module, data: Data, results: dict[str, Any], picture: bytes, layers: Layers | None = None
    ) -> None:
        """results.json says that the files beside it are complete, and are what it reports on."""
        weights, results = checkpoint.weights_file(network), results | {"versions": versions()}
        write_whole(self.path / ".new-weights", weights)
        (self.path / "results.json").unlink(missing_ok=True)
        (self.path / ".new-weights").replace(self.path / "model.safetensors")
        self._describe(data, results, layers or describe(network))
        write_whole(self.path / "results.json", as_json(results))
        if picture:
            write_whole(self.path / "report.png", picture)
