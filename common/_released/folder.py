"""`common.checkpoint` and `common.run_folder`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from common import options, training
from common._core.record import folder, identity, provenance
from common._core.record.folder import LOCK_PATIENCE_SECONDS  # noqa: F401
from common._core.saving import checkpoint
from common._core.saving.checkpoint import CONTENTS, MANIFEST  # noqa: F401
from common._core.saving.files import FORMAT_VERSION, write_whole  # noqa: F401
from common._core.settings import Settings
from common.data import Data

Checkpoint = dict[str, Any]  # "model", "optimizer" (with all other state) and "progress"


def weights_file(network: nn.Module, metadata: dict[str, str] | None = None) -> bytes:
    return safetensors.torch.save(checkpoint.separate(network.state_dict()), metadata)


def save(root: Path, network: nn.Module, optimizer_state: dict[str, Any], progress: dict[str, Any], keep: int) -> None:
    checkpoint.save(root, network.state_dict(), optimizer_state, progress, keep)


def load_newest(root: Path) -> Checkpoint | None:
    return loaded(*checkpoint.newest(root) or (None, None))


def loaded(path: Path | None, progress: Any) -> Checkpoint | None:
    if not path:
        return None
    weights = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path / checkpoint.WEIGHTS).items()}
    return {"model": weights, "optimizer": checkpoint.load_plain(path / checkpoint.REST), "progress": progress}


class RunFolder(folder.RunFolder):
    def claim(self) -> Any:
        path, progress, results = super().claim()
        return loaded(path, progress), results

    def refuse_contradictions(self, earlier: dict[str, Any], args: Namespace, data: Data, processes: int) -> None:
        settings = Settings(self.path, may_change=training._free_flags(args, earlier))
        settings.set_flags(options.experiment(args))
        about: dict[str, Any] = {
            "data": data.source,
            "data_digest": data.digest,
            "data_probe": data.probe,
            "optimizers": [],
        }
        identity.refuse_other_run(settings, about | {"shape": {}}, earlier | {"shape": {}})
        training._global_batch_size(args, earlier, processes)

    def keep_if_best(self, network: nn.Module, step: int, merit: float, first: bool) -> None:
        self.save_best(network.state_dict(), step, merit, first)

    def finish(
        self, network: nn.Module, data: Data, results: dict[str, Any], picture: bytes, layers: Any = None
    ) -> None:
        card = {"spec": data.spec, "layers": [layers or provenance.describe_layers(network)]}
        files = {"held_out.json": data.held_out_names(), "data.json": data.summary}
        self.write_results(network.state_dict(), results | {"versions": provenance.versions()}, card, files)
        if picture:
            write_whole(self.path / "report.png", picture)
