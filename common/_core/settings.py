"""What a run is asked to be, and where it stands."""

import hashlib
import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Settings:
    run_dir: Path = Path()
    config: dict[str, Any] = field(default_factory=dict)
    micro_batch: int | None = None
    bitwise: bool = False
    save_every: int | None = None
    best: str | None = None

    # The shipped scripts have flags for these.
    script: Path = field(default_factory=lambda: Path(sys.argv[0]).absolute())
    argv: list[str] = field(default_factory=lambda: sys.argv[1:])
    seed: int | None = None  # None: the script's own
    last_step: int | None = None
    save_period: int = 1  # in epochs
    save_minutes: float = 5.0
    keep: int = 3
    log_every: int = 20
    timeout: int = 600
    bitwise_threads: int = 1
    allow_changed_model: bool = False
    checks_own_config: bool = False  # against the folder's run, where some options may change
    # An epoch is saved before its closing code, not after. A resumed run then passes through an empty batch loop,
    # which a script that averages or prints its last loss would not survive.
    saves_before_closing: bool = False

    def as_config(self, values: Any) -> dict[str, Any]:
        """As it comes back from JSON. The run's own folder is no part of it, so that the folder may move."""

        def as_text(value: Any) -> Any:
            if isinstance(value, set | frozenset):
                return sorted(map(str, value))
            return value.tolist() if hasattr(value, "tolist") else re.sub(r" at 0x[0-9a-f]+", "", str(value))

        if values is None:
            pieces = (piece for word in self.argv for piece in (word.split("=", 1) if word[:2] == "--" else [word]))
            values = {"arguments": [piece for piece in pieces if not self.is_run_dir(piece)]}
        values = values if hasattr(values, "items") else vars(values)
        return json.loads(json.dumps({k: v for k, v in values.items() if not self.is_run_dir(v)}, default=as_text))

    def is_run_dir(self, value: Any) -> bool:
        return isinstance(value, str | Path) and Path(value) == self.run_dir != Path()

    def default_run_dir(self) -> Path:
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode()).hexdigest()
        return Path("runs", f"{self.script.stem}-{digest[:8]}")


def differences(ours: dict[str, Any], theirs: dict[str, Any], where: str) -> list[str]:
    return [
        f"{name} is {ours.get(name, 'absent')}, but {theirs.get(name, 'absent')} {where}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name) and repr(ours.get(name)) != repr(theirs.get(name))  # NaN is NaN
    ]


@dataclass
class Position:
    updates: int = 0
    batches: int = 0
    epochs: int = 0  # that are over, their closing code included
    batches_in_epoch: int = 0
    readings: int = 0  # of loaders for evaluation, since the last update
    groups_at_opening: list[int] = field(default_factory=list)  # how many each optimizer had as the epoch opened
    # The number of the loader and the place of each iteration over a sampler that has state of its own.
    samplings: list[list[int]] = field(default_factory=list)
    samplings_at_opening: int = 0

    @classmethod
    def stored_in(cls, record: dict[str, Any], batches_per_epoch: int) -> "Position":
        if "position" in record:
            return cls(**record["position"])
        steps = record["steps"]  # before format 3, each batch was an update, and no checkpoint followed closing code
        epochs = (steps - 1) // batches_per_epoch
        return cls(steps, steps, epochs, steps - epochs * batches_per_epoch)
