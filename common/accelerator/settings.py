"""What a run is asked to be."""

import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import code, secrets

RANKS = ("rank", "local_rank")  # launchers put these among a script's options
NO_PART_OF_A_RUN = (*RANKS, "overwrite", "allow_changed_model")
COUNTS = ("micro_batch", "bitwise_threads", "save_every", "save_every_epochs", "keep_checkpoints", "log_every")
CONTINUE = "DDP_RECIPES_CONTINUE"


@dataclass
class Arguments:
    """What `Accelerator` takes beside Accelerate's own arguments."""

    run_dir: Any = None  # the run's folder; by default one under runs/, which another run never shares
    config: Any = None  # what makes this run this run; by default the command's arguments
    may_change: Any = ()  # keys of the config that may differ on a resume
    allow_changed_model: bool = False  # go on with the folder's run although the code differs
    overwrite: bool = False  # replace a different run in the folder; the same run still resumes
    best: str | None = None  # "max:NAME" or "min:NAME": the logged score that picks best.safetensors

    micro_batch: int | None = None  # the most samples in one forward pass; the loop's body runs once for each
    bitwise: bool = False  # the same bytes on any number of processes; it needs micro_batch
    bitwise_threads: int = 1  # per process
    allow_unused_parameters: bool = True  # False is a little faster, if each gets a gradient in every step

    save_every: int | None = None  # updates
    save_every_epochs: int = 1
    save_every_minutes: float = 5.0  # since the last checkpoint
    keep_checkpoints: int = 3
    log_every: int = 20  # updates per row of the training loss in metrics.jsonl


@dataclass
class Settings(Arguments):
    """With what `describe` and the lookup of the folder have added. The config holds no secret."""

    script: Path = field(default_factory=lambda: Path(sys.argv[0]).absolute())
    argv: list[str] = field(default_factory=lambda: sys.argv[1:], repr=False)
    hidden: list[secrets.Secret] = field(default_factory=list, repr=False)  # what was taken out of the config
    flags: set[str] = field(default_factory=set)  # the keys of the config that are flags
    facts: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Any] = field(default_factory=dict)

    runs: Path = Path("runs")  # holds the default folders
    continued: Path | None = None  # the folder that CONTINUE names, if it means this run
    folder: Path = Path()  # a default one may change at `epochs()`, when the data is known
    folder_was_read: bool = False
    tag: object = None  # of a new default folder
    logs: str = ""  # Accelerate's project_dir, unless the script has named one

    def __post_init__(self) -> None:
        self.run_dir = Path(self.run_dir).expanduser() if self.run_dir else None
        self.may_change = {self.may_change} if isinstance(self.may_change, str) else set(self.may_change)
        self.bitwise = bool(self.bitwise)
        # The flag that names the run's folder is no part of the config either.
        words = self.words()
        self.folder_flags = {
            flag for flag, value in zip(words, words[1:]) if self.is_run_dir(value) and flag[:1] == "-"
        }
        given = self.config
        self.config = {}
        self.add_to_config(given)
        self.first_config = dict(self.config)

    @property
    def named_folder(self) -> Path | None:
        return self.continued or self.run_dir

    @property
    def must_go_on(self) -> bool:
        """Whether a different run in the folder is a reason to stop."""
        return bool(self.continued or self.run_dir and not self.overwrite)

    @property
    def allows_edits(self) -> bool:
        return bool(self.continued or self.allow_changed_model)

    @property
    def given_flags(self) -> set[str]:
        return flag_names(self.argv)

    @property
    def overwriting(self) -> str:
        """As this script's user would ask for it."""
        return "--overwrite" if "recipe" in self.flags else "overwrite=True"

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

    def guessed_secrets(self) -> dict[str, str]:
        """Digests by name. Such a value may be a setting after all, and is too long and random to be found again."""
        guessed = [each for each in self.hidden if not each.is_sure]
        texts = {each.name: {other.text for other in guessed if other.name == each.name} for each in guessed}
        return {name: code.digest(sorted(texts[name]))[:8] for name in texts}

    def hidden_names(self) -> list[str]:
        return list(dict.fromkeys(each.name for each in self.hidden or secrets.found_in({"arguments": self.argv})))

    def binding(self, config: dict[str, Any]) -> dict[str, Any]:
        """The part of a config that a resume must repeat."""
        binding = {name: value for name, value in config.items() if name not in {*self.may_change, *NO_PART_OF_A_RUN}}
        if isinstance(words := binding.get("arguments"), list):
            words = without_flags(words, {*self.may_change, *NO_PART_OF_A_RUN})
            binding["arguments"] = [word for word in words if str(word) not in self.folder_flags]
        return secrets.blanked(binding)

    def as_json(self, given: Any) -> dict[str, Any]:
        """The run's own folder is no part of the config, so that the folder may move."""
        if given is None:
            given = {"arguments": [word for word in self.words() if not self.is_run_dir(word)]}
        entries = given.items() if hasattr(given, "items") else vars(given).items()
        config = {name: value for name, value in entries if name in self.flags or not self.is_run_dir(value)}
        return json.loads(json.dumps(config, default=as_text))

    def words(self) -> list[str]:
        return [part for word in self.argv for part in (word.split("=", 1) if word.startswith("--") else [word])]

    def is_run_dir(self, value: Any) -> bool:
        return isinstance(value, str | Path) and Path(value) == self.run_dir and str(value) != ""


def as_text(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))


def flag_names(words: list[str]) -> set[str]:
    names = {word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")}
    return names | {name.removeprefix("no_") for name in names}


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
