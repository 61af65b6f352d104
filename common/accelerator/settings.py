"""What a run is asked to be."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from . import code, notebook, secrets, settings_files

RANKS = ("rank", "local_rank")  # launchers put these among a script's options
NO_PART_OF_A_RUN = (*RANKS, "overwrite", "allow_changed_model")
COUNTS = ("micro_batch", "bitwise_threads", "save_every", "save_every_epochs", "keep_checkpoints", "log_every")
CONTINUE = "DDP_RECIPES_CONTINUE"


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Settings(Arguments):
    """With the command, and with what `describe` has added. The config holds no secret."""

    script: Path = Path()
    argv: Sequence[str] = field(default=(), repr=False)
    modules: code.Code = field(default_factory=dict)  # as they were when the accelerator was made
    is_interactive: bool = False  # there is no script file, as in a notebook
    cell: str | None = None  # then a digest of the cell that has made the accelerator

    first_config: dict[str, Any] = field(default_factory=dict)  # before `describe`
    hidden: Sequence[secrets.Secret] = field(default=(), repr=False)  # what was taken out of the config
    flags: frozenset[str] = frozenset()  # the keys of the config that are flags
    folder_flags: frozenset[str] = frozenset()  # those that name the run's folder, and so are no part of the config
    file_digests: dict[str, str] = field(default_factory=dict)  # of the files of settings that the config names
    facts: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Any] = field(default_factory=dict)

    runs: Path = Path("runs")  # holds the default folders
    continued: Path | None = None  # the folder that CONTINUE names, if it means this run

    @classmethod
    def of(cls, **arguments: Any) -> "Settings":
        given = cls(**arguments)
        is_interactive = notebook.is_interactive()
        settings = replace(
            given,
            run_dir=Path(given.run_dir).expanduser() if given.run_dir else None,
            config={},
            may_change=frozenset([given.may_change] if isinstance(given.may_change, str) else given.may_change),
            bitwise=bool(given.bitwise),
            is_interactive=is_interactive,
            cell=notebook.running_cell() if is_interactive else None,
        ).with_command(["notebook"] if notebook.is_ipython() else sys.argv)  # a kernel's arguments are not the user's
        words = settings.words()
        named_by = (flag for flag, value in zip(words, words[1:]) if settings.is_run_dir(value) and flag[:1] == "-")
        settings = settings.with_config(given.config)
        return replace(settings, first_config=settings.config, folder_flags=frozenset(named_by))

    def described(
        self,
        flags: dict[str, Any] | None = None,
        may_change: Iterable[str] = (),
        command: Sequence[str] | None = None,
        facts: dict[str, Any] | None = None,
        files: dict[str, Any] | None = None,
    ) -> "Settings":
        settings = replace(
            self.with_command(command) if command else self,
            flags=self.flags.union(flags or ()),
            may_change=self.may_change.union(may_change),
            facts=self.facts | (facts or {}),
            files=self.files | (files or {}),
        )
        return settings if flags is None else settings.with_config(flags)

    def with_command(self, command: Sequence[str]) -> "Settings":
        script = Path(command[0]).absolute()
        return replace(self, script=script, argv=list(command[1:]), modules=code.describe(script))

    def with_config(self, given: Any) -> "Settings":
        """By default the config is the command's arguments."""
        config = self.as_json(given)
        shown = secrets.hidden(config)
        unread = set(settings_files.named_in(shown)) - self.file_digests.keys()
        return replace(
            self,
            config=self.config | shown,
            hidden=[*self.hidden, *secrets.found_in(config)],
            file_digests=self.file_digests | settings_files.digests(sorted(unread)),
        )

    def settings_files(self, cell: str | None) -> dict[str, str]:
        """The digests of those that count as code."""
        names = settings_files.named_in(self.binding(self.config))
        unwritten = (name for name in names if not settings_files.was_written(name, cell))
        return {name: self.file_digests[name] for name in unwritten if name in self.file_digests}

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


def guessed_secrets(hidden: Iterable[secrets.Secret]) -> dict[str, str]:
    """Digests by name. Such a value may be a setting after all."""
    texts: dict[str, set[str]] = {}
    for each in hidden:
        if not each.is_sure:
            texts.setdefault(each.name, set()).add(each.text)
    return {name: code.digest(sorted(some))[: secrets.digest_length(some)] for name, some in texts.items()}


def as_text(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))


def flag_names(words: Sequence[str]) -> set[str]:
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


def are_equal(first: Any, second: Any) -> bool:
    return first == second or repr(first) == repr(second)  # NaN is NaN
