"""What an epoch needs of its run."""

import abc

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm  # private, but the only base that all kinds share

from ..batches import randomness
from ..batches.loader import Loader
from ..batches.micro_batches import Splitter
from ..errors import UserError
from ..processes.rank_sync import RankSync
from ..saving.state import TrainingState
from ..saving.variables import Variables
from ..steps.steps import Steps
from .evaluation import Evaluations
from .position import Length, Position
from .prepared import Prepared


class Loop(abc.ABC):
    prepared: Prepared
    state: TrainingState
    variables: Variables
    loader: Loader
    length: Length
    position: Position
    steps: Steps
    evaluations: Evaluations
    rank_sync: RankSync

    @abc.abstractmethod
    def after_restoring(self) -> None:
        """The checkpoint has been loaded, with the script's variables."""

    @abc.abstractmethod
    def after_batch(self, samples: int) -> None:
        """Logs and saves, if either is due."""

    def splitter(self) -> Splitter:
        layers = self.state.layers()
        if any(type(layer) is nn.SyncBatchNorm and any(layer.children()) for layer in layers):
            raise UserError(
                "torch's convert_sync_batchnorm has dropped the activations inside this model's BatchNorm layers. "
                "Use timm.layers.convert_sync_batchnorm."
            )
        return Splitter(
            self.prepared.processes,
            self.prepared.settings.micro_batch,
            min(self.loader.total_batch_size or 0, len(self.loader.dataset)),  # type: ignore[arg-type]
            self.prepared.settings.bitwise,
            batchnorm=any(isinstance(layer, _BatchNorm) for layer in layers),
            synced_batchnorm=any(isinstance(layer, nn.SyncBatchNorm) for layer in layers),
        )

    def reseed(self, place: randomness.SeedKey) -> None:
        randomness.reseed(*place, device=self.prepared.device)
