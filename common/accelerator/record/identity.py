"""Which run this is. The same run has the same config, seed, code, data, optimizers and schedulers."""

import builtins
import contextlib
import hashlib
import inspect
import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from .. import formats
from ..batches import data_sketch
from ..batches.loader import Loader
from ..errors import UserError, refuse_if_any, warn
from ..processes.group import on_main
from ..run.position import Length
from ..run.prepared import Prepared
from ..saving.state import TrainingState
from ..settings import Settings, differences
from . import code, provenance, secrets
from .folder import ResumePoint
from .metrics_log import Row, plain
from .stored import stored_runs

# These choose an implementation, which may follow the device.
NO_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
IF_REPAIRED = (
    "If the edit is a repair, go on with --allow-changed-model (allow_changed_model=True). "
    "To start again in its place, pass --overwrite (overwrite=True)"
)


class Differences(NamedTuple):
    code: list[str]
    other: list[str]


def describe(accelerator: Accelerator, prepared: Prepared, state: TrainingState, loader: Loader, length: Length) -> Row:
    """What every checkpoint of this start says, and the results too."""
    settings = prepared.settings
    samples = len(loader.dataset)  # type: ignore[arg-type]
    first_states = sorted(repr(each.state_dict()) for each in state.schedulers())
    sketched = [] if "data_digest" in settings.facts else dict.fromkeys([loader, *prepared.loaders])
    return {
        "script": settings.script.stem,
        "seed": prepared.seed,
        "planned_steps": length.updates,
        "planned_epochs": len(length.epochs),
        "schedule_steps": length.updates,
        "global_batch_size": loader.total_batch_size,
        "train_samples": samples,
        # Whatever, beside the config, decides which samples make up which step.
        "shape": {
            "the global batch": loader.total_batch_size,
            "the loader's length": loader.length,
            "the data set's length": samples,
            "gradient_accumulation_steps": length.accumulation,
            "bitwise": settings.bitwise and f"on, with passes of {settings.micro_batch}",
        },
        "platform": platform(accelerator),
        "optimizers": [describe_optimizer(each) for each in state.optimizers],
        "schedulers": hashlib.sha256(repr(first_states).encode()).hexdigest()[:16],  # tells what they were built for
        "rates": [some_rates(each, length) for each in state.schedulers() if isinstance(each, LambdaLR)],
        "code": on_main(lambda: code.describe(settings.script)),
        "data_sketches": data_sketch.agreed_sketches(list(sketched)),
    } | secrets.hidden(settings.facts)


def describe_optimizer(optimizer: torch.optim.Optimizer) -> Row:
    groups = [group | {"params": len(group["params"])} for group in optimizer.param_groups]
    return {"type": type(optimizer).__name__, "groups": plain(groups)}


def some_rates(scheduler: LambdaLR, length: Length) -> list[str]:
    """Its state does not hold its functions. They may be defined for the epochs alone."""
    rates = []
    with contextlib.suppress(LookupError, ArithmeticError, ValueError):
        for step in 1, len(length.epochs) - 1, length.updates // 2, length.updates - 1:
            rates += [f"{float(rule(step)):.9g}" for rule in scheduler.lr_lambdas]
    return rates


def platform(accelerator: Accelerator) -> str:
    on_gpu = accelerator.device.type == "cuda"
    processor = torch.cuda.get_device_name() if on_gpu else torch.backends.cpu.get_cpu_capability()
    return f"{processor} with torch {torch.__version__} and mixed precision '{precision(accelerator)}'"


def precision(accelerator: Accelerator) -> str:
    return accelerator.mixed_precision if accelerator.native_amp else "no"


def compare(settings: Settings, now: Row, state: TrainingState, stored: Row) -> Differences:
    """`stored` is a checkpoint's progress, or a finished run's results."""
    found = config_differences(settings, now["code"], stored)
    if stored["seed"] not in (None, now["seed"]):
        found.append(f"the seed is {now['seed']}, but {stored['seed']} in that run")
    if (
        "samples" in data_sketch.between_launches(now["data_sketches"], stored["data_sketches"])
        or now.get("data_digest") != stored["data_digest"]
    ):
        found.append(f"{now.get('data', 'the data')} gives other samples than {stored['data'] or 'that run had'}")
    found += differences({name: now["shape"][name] for name in stored["shape"]}, stored["shape"], "in that run")
    for number, (ours, theirs) in enumerate(zip(now["optimizers"], stored["optimizers"]), 1):
        found += optimizer_differences(f"optimizer {number}", ours, theirs)
    found += scheduler_differences(now, state, stored)
    if "world_size" in stored and (hasattr(builtins, "__IPYTHON__") or not settings.script.is_file()):
        found.append("there is no script file, as in a notebook, so nothing says that the code is the same")
    edits = provenance.layer_changes(state.models, stored["layers"])
    edits += [f"{file} has been edited" for file in code.edited(now["code"], stored["code"], settings.script)]
    return Differences(edits, found)


def config_differences(settings: Settings, modules: code.Code, stored: Row) -> list[str]:
    """A flag that the script has gained contradicts no run, unless it is given."""
    ours = settings.binding(settings.config)
    theirs = settings.binding(stored["options"])
    flags = settings.flags.union(*(module["flags"] for module in modules.values()))
    given = {word[2:].partition("=")[0].replace("-", "_").removeprefix("no_") for word in settings.argv}
    ours = {name: value for name, value in ours.items() if name in theirs or name not in flags or name in given}

    def spelt(config: Row) -> Row:
        return {f"--{name.replace('_', '-')}" if name in flags else name: value for name, value in config.items()}

    hint = "" if settings.flags else " (a key that leaves the result as it is belongs in may_change=)"
    return differences(spelt(ours), spelt(theirs), f"in that run{hint}")


def optimizer_differences(name: str, now: Row, before: Row) -> list[str]:
    """A class of the script's own may have been renamed, and torch adds settings from time to time."""
    if now["type"] != before["type"] and hasattr(torch.optim, now["type"]):
        return [f"{name} is {now['type']}, but {before['type']} in that run"]
    found = []
    for number, groups in enumerate(zip(now["groups"], before["groups"]), 1):
        # A scheduler has set `lr` for the first step, which may follow the run's length.
        ours, theirs = (group | {"lr": group.get("initial_lr", group.get("lr"))} for group in groups)
        for key in ours.keys() & theirs.keys() - {*NO_SETTINGS, "initial_lr"}:
            if ours[key] != theirs[key]:
                setting = "the learning rate, lr," if key == "lr" else key
                found.append(f"{setting} of {name}, group {number}, is {ours[key]}, but {theirs[key]} in that run")
    return sorted(found)


def scheduler_differences(now: Row, state: TrainingState, stored: Row) -> list[str]:
    """A LambdaLR can be stretched to another length. Another scheduler's state may follow torch's version."""
    is_stretchable = all(isinstance(each, LambdaLR) for each in state.schedulers())
    is_known = stored["rates"] is not None or stored["schedulers"] != formats.NO_SCHEDULERS
    same_torch = stored["versions"].get("torch") == provenance.versions()["torch"]
    other_state = is_known and now["schedulers"] != stored["schedulers"]
    if stored["schedule_steps"] not in (None, now["schedule_steps"]) and other_state and not is_stretchable:
        return [
            f"its scheduler was built for {stored['schedule_steps']:,} steps, and cannot be stretched to "
            f"{now['schedule_steps']:,}, as a LambdaLR could"
        ]
    same_length = all(stored[name] == now[name] for name in ("schedule_steps", "planned_steps", "planned_epochs"))
    other_rates = stored["rates"] not in (None, now["rates"])
    if same_length and (other_rates or other_state and same_torch and not is_stretchable):
        return ["a scheduler has other settings than in that run"]
    return []


def first_folder(settings: Settings) -> Path:
    """Before the data is known: the newest run with this config and code, or else a new folder."""
    modules = code.describe(settings.script)
    for folder, stored in stored_runs(settings.script, settings.runs):
        is_edited = code.edited(modules, stored["code"], settings.script) and not settings.allow_changed_model
        if not (is_edited or config_differences(settings, modules, stored)):
            return folder
    return new_folder(settings, modules)


def choose_folder(settings: Settings, now: Row, state: TrainingState) -> Path:
    """Among the default folders: this run's, or else a new one."""
    runs = dict(stored_runs(settings.script, settings.runs))
    edited: dict[Path, list[str]] = {}
    for folder, stored in runs.items():
        found = compare(settings, now, state, stored)
        if not found.other and now["planned_steps"] >= stored["steps"]:
            edited[folder] = found.code
    unfinished = [folder for folder in edited if "world_size" not in runs[folder]]
    candidates = [folder for folder in edited if not edited[folder]]
    candidates.sort(key=lambda folder: -runs[folder]["steps"])
    candidates += unfinished  # an edit may be a repair, which only the user knows
    candidates += list(edited) * settings.allow_changed_model
    if not settings.folder_was_read:
        identity = [now.get(name) for name in ("code", "seed", "shape", "optimizers", "schedulers", "data_digest")]
        sketches = [each["in memory"] for each in now["data_sketches"]]
        return candidates[0] if candidates else new_folder(settings, [identity, sketches, now["rates"]])
    if candidates and candidates[0] != settings.folder and settings.folder not in runs:
        refuse_if_any(
            edited[candidates[0]], f"the run in {candidates[0]} is unfinished. {IF_REPAIRED}, and name its folder:"
        )
    return settings.folder  # the script may have written there, so it is as if it had named it


def new_folder(settings: Settings, identity: Any) -> Path:
    """Its name follows the run, so that two jobs which begin together do not meet."""
    text = json.dumps([settings.binding(settings.config), identity], sort_keys=True)
    stem = "-".join(filter(None, [settings.script.stem, settings.facts.get("label")]))
    taken = dict(stored_runs(settings.script, settings.runs))
    folders = (settings.runs / f"{stem}-{code.digest([text, number])[:8]}" for number in itertools.count())
    return next(folder for folder in folders if folder not in taken)


def is_other_run(settings: Settings, found: Differences) -> bool:
    """Stops, unless it may be replaced."""
    edits = [] if settings.allow_changed_model else found.code
    if not settings.overwrite:
        remedy = (
            "Repeat its command, name another folder (--output-dir, run_dir=), or pass --overwrite (overwrite=True)"
        )
        if not settings.run_dir:
            remedy = (
                "The script has used that folder before epochs(). Put what differs into the config, or name a folder"
            )
        refuse_if_any(found.other and found.other + edits, f"{settings.folder} holds a different run. {remedy}:")
        refuse_if_any(edits, f"{settings.folder} holds a different run: its code was another. {IF_REPAIRED}:")
    return bool(found.other or edits)


def is_finished(settings: Settings, now: Row, earlier: ResumePoint) -> bool:
    """Whether the folder has the result that is asked for. Refuses a length that it cannot have."""
    _, progress, results = earlier
    asked = now["planned_steps"]
    if results:
        same_length = results["planned_epochs"] in (None, now["planned_epochs"]) and results["planned_steps"] == asked
        if same_length or results["steps"] == asked or results["ended_early"]:
            return True
    done = max((each["steps"] for each in (progress, results) if each), default=0)
    if done > asked:
        raise UserError(
            f"the run in {settings.folder} has done {done:,} steps, and this command asks for only {asked:,}. "
            "Ask for more, or choose another folder."
        )
    if results and not progress and not results["has_final_state"]:
        raise UserError(f"{settings.folder} has no whole checkpoint to go on from. Choose another folder.")
    if progress and settings.bitwise and progress["platform"] not in (None, now["platform"]):
        warn(f"bitwise ran on {progress['platform']}, and now on {now['platform']}: the bytes may differ.")
    return False


def refuse_multiplied_schedule(schedulers: list[LRScheduler], length: Length, processes: int, meant: int) -> None:
    """Plain Accelerate steps a scheduler once for each process, so scripts multiply its length."""
    honest = {meant, length.updates, len(length.epochs), len(length.epochs) * length.steps_per_epoch}
    multiplied = {processes * length.updates, processes * len(length.epochs)} - honest
    for scheduler in schedulers:
        lengths = [getattr(scheduler, name, None) for name in ("T_max", "total_steps", "total_iters")]
        for rule in getattr(scheduler, "lr_lambdas", []):
            named = inspect.getclosurevars(rule) if inspect.isfunction(rule) else None
            values = {**named.nonlocals, **named.globals} if named else getattr(rule, "keywords", {})
            lengths += [value for name, value in values.items() if "warm" not in name and "size" not in name]
        if found := multiplied.intersection(each for each in lengths if isinstance(each, int)):
            raise UserError(
                f"the schedule is {min(found):,} steps long, which is {processes} processes times the run's length. "
                "Here a scheduler steps once per step on any number of processes, so take out the factor num_processes."
            )
