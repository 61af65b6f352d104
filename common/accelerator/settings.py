"""What a run is asked to be."""

import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .record import secrets

RANKS = ("rank", "local_rank")  # launchers put these among a script's options
NO_PART_OF_A_RUN = (*RANKS, "overwrite", "allow_changed_model")
COUNTS = ("micro_batch", "bitwise_threads", "save_every", "save_every_epochs", "keep_checkpoints", "log_every")


@dataclass
class Settings:
    """The accelerator's arguments, and what `describe` has added. The config holds no secret."""

    run_dir: Path | None = None  # as it was named
    runs: Path = Path("runs")  # holds the default folders
    folder: Path = Path()  # a default one may change at `epochs()`, when the data is known
    folder_was_read: bool = False
    logs: str = ""  # Accelerate's project_dir, unless the script has named one
    config: dict[str, Any] = field(default_factory=dict)
    may_change: set[str] = field(default_factory=set)
    allow_changed_model: bool = False
    overwrite: bool = False
    best: str | None = None

    micro_batch: int | None = None
    bitwise: bool = False
    bitwise_threads: int = 1
    allow_unused_parameters: bool = True

    save_every: int | None = None
    save_every_epochs: int = 1
    save_every_minutes: float = 5.0
    keep_checkpoints: int = 3
    log_every: int = 20

    script: Path = field(default_factory=lambda: Path(sys.argv[0]).absolute())
    argv: list[str] = field(default_factory=lambda: sys.argv[1:], repr=False)
    hidden: list[secrets.Secret] = field(default_factory=list, repr=False)  # what was taken out of the config
    flags: set[str] = field(default_factory=set)  # the keys of the config that are flags
    facts: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Any] = field(default_factory=dict)

    def faults(self) -> list[str]:
        faults = []
        for name in COUNTS:
            value = getattr(self, name)
            may_be_none = name in ("micro_batch", "save_every")
            if not (isinstance(value, int) and value > 0 or value is None and may_be_none):
                faults.append(f"{name}: expected a whole number from 1, not {value!r}")
        if not (isinstance(self.save_every_minutes, int | float) and self.save_every_minutes >= 0):
            faults.append(f"save_every_minutes: expected a number from 0, not {self.save_every_minutes!r}")
        if self.bitwise and not self.micro_batch:
            faults.append("bitwise: it needs micro_batch, which fixes how a batch is split")
        if self.best is not None and not re.fullmatch(r"(min|max):.+", self.best):
            faults.append(f"best: expected min:NAME or max:NAME, not {self.best}")
        return faults

    def add_to_config(self, given: Any) -> None:
        """By default the config is the command's arguments."""
        config = self.as_json(given)
        self.hidden += secrets.found_in(config)
        self.config |= secrets.hidden(config)

    def hidden_names(self) -> list[str]:
        return list(dict.fromkeys(each.name for each in self.hidden or secrets.found_in({"arguments": self.argv})))

    def binding(self, config: dict[str, Any]) -> dict[str, Any]:
        """The part of a config that a resume must repeat."""
        binding = {name: value for name, value in config.items() if name not in {*self.may_change, *NO_PART_OF_A_RUN}}
        if isinstance(words := binding.get("arguments"), list):
            binding["arguments"] = without_flags(words, {*self.may_change, *NO_PART_OF_A_RUN})
        return secrets.blanked(binding)

    def as_json(self, given: Any) -> dict[str, Any]:
        """The run's own folder is no part of the config, so that the folder may move."""
        if given is None:
            words = []
            for word in self.argv:
                words += word.split("=", 1) if word.startswith("--") else [word]
            given = {"arguments": [word for word in words if not self.is_run_dir(word)]}
        entries = given.items() if hasattr(given, "items") else vars(given).items()
        config = {name: value for name, value in entries if name in self.flags or not self.is_run_dir(value)}
        return json.loads(json.dumps(config, default=as_text))

    def is_run_dir(self, value: Any) -> bool:
        return isinstance(value, str | Path) and Path(value) == self.run_dir and str(value) != ""


def as_text(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))


def without_flags(words: list[Any], names: set[str]) -> list[Any]:
    """A command's words, without the named flags and their values."""
    kept = []
    skipping = False
    for word in words:
        if str(word).startswith("--"):
            skipping = word[2:].replace("-", "_") in names
        if not skipping:
            kept.append(word)
    return kept


def differences(ours: dict[str, Any], theirs: dict[str, Any], where: str) -> list[str]:
    return [
        f"{name} is {ours.get(name, 'absent')}, but {theirs.get(name, 'absent')} {where}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name) and repr(ours.get(name)) != repr(theirs.get(name))  # NaN is NaN
    ]
