"""Which run this is. The same run has the same config, seed, code, data, optimizers and schedulers."""

import builtins
import contextlib
import hashlib
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch.optim.lr_scheduler import LambdaLR

from .. import code, formats, secrets
from ..batches import data_sketch
from ..batches.loader import Loader
from ..errors import UserError, refuse_if_any, warn
from ..processes.exchange import exchange
from ..processes.group import on_main
from ..saving.state import TrainingState
from ..settings import CONTINUE, Settings, differences
from ..steps.position import Length
from ..steps.prepared import Prepared
from . import provenance
from .folder import ResumePoint
from .metrics_log import Row, plain

# These choose an implementation, which may follow the device.
NO_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
SET_ORDER = "ids or an order from a set differ in each launch, so use sorted"


class Differences(NamedTuple):
    other: list[str]
    code: list[str]  # an edit may be a repair, which only the user knows
    unknown: list[str]  # what the run has not kept, or may not keep

    def is_other_run(self, settings: Settings) -> bool:
        return bool(self.other or self.code and not settings.allows_edits)

    def is_same_run(self, settings: Settings) -> bool:
        return not self.other and (settings.allows_edits or not (self.code or self.unknown))


def describe(accelerator: Accelerator, prepared: Prepared, state: TrainingState, loader: Loader, length: Length) -> Row:
    """What every checkpoint of this start says, and the results too."""
    settings = prepared.settings
    samples = len(loader.dataset)  # type: ignore[arg-type]
    first_states = sorted(repr(each.state_dict()) for each in state.schedulers())
    if len(set(exchange(repr(settings.facts.get("data_digest"))))) > 1:
        raise UserError(f"{data_sketch.OTHER_DATA} their data_digest differs.")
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
        # The config as the command had it, where `describe` has changed it.
        "asked": {name: value for name, value in settings.first_config.items() if value != settings.config[name]},
        "guessed_secrets": settings.guessed_secrets(),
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
    """`stored` is a checkpoint's progress, a finished run's results, or a start."""
    found = compare_command(settings, now["code"], stored)
    if stored["seed"] not in (None, now["seed"]):
        found.other.append(f"the seed is {now['seed']}, but {stored['seed']} in that run")
    sketches = data_sketch.between_launches(now["data_sketches"], stored["data_sketches"])
    if now.get("data_digest") != stored["data_digest"]:
        found.other.append(f"{now.get('data', 'the data')} gives other samples than {stored['data'] or 'that run had'}")
    elif "samples" in sketches:
        found.other.append(f"the data gives other samples than that run had ({SET_ORDER})")
    elif stored["split_digest"] not in (None, now.get("split_digest")):
        found.other.append("the hold-out is another than in that run")
    elif "collated" in sketches and now["platform"] == stored["platform"]:  # padding may follow the precision
        found.code.append(f"collate_fn gives other batches than in that run ({SET_ORDER})")
    found.other.extend(
        differences({name: now["shape"][name] for name in stored["shape"]}, stored["shape"], "in that run")
    )
    for number, (ours, theirs) in enumerate(zip(now["optimizers"], stored["optimizers"]), 1):
        found.other.extend(optimizer_differences(f"optimizer {number}", ours, theirs))
    found.other.extend(scheduler_differences(now, state, stored))
    if not found.other:
        found.code[:0] = provenance.layer_changes(state.models, stored["layers"])
    return found


def compare_command(settings: Settings, modules: code.Code, stored: Row) -> Differences:
    """The config and the code, which are known before the data is."""
    found = Differences([], [], [])
    ours = settings.binding(settings.config)
    theirs = settings.binding(stored["options"])
    flags = settings.flags | code.declared_flags(modules)
    gained = flags - settings.given_flags - theirs.keys()  # such a flag contradicts no run
    hint = "" if settings.flags else " (a key that leaves the result as it is belongs in may_change=)"
    for name in (name for name in ours | theirs if name not in gained):
        spelt = f"--{name.replace('_', '-')}" if name in flags else name
        if texts := differences({spelt: ours.get(name)}, {spelt: theirs.get(name)}, f"in that run{hint}"):
            if secrets.could_be(stored["options"].get(name), settings.config.get(name)):
                found.unknown.append(f"{spelt} was taken for a secret in that run, so it cannot be compared")
            else:
                found.other.extend(texts)
    guessed = settings.guessed_secrets()
    stored_guesses = guessed if stored["guessed_secrets"] is None else stored["guessed_secrets"]
    for name in {name for name, _ in guessed.items() ^ stored_guesses.items()}:
        if name.partition(".")[0].replace("-", "_") not in settings.may_change:
            found.unknown.append(f"{name} has changed, and may be either a secret or a setting")
    lost = [module["path"] for module in stored["code"].values() if module["digest"] is None]
    found.unknown.extend(f"that run has lost its copy of {file}" for file in lost)
    edited = code.edited(modules, stored["code"], settings.script)
    found.code.extend(f"{file} has been edited" for file in edited if file not in lost)
    if stored["is_result"] and (hasattr(builtins, "__IPYTHON__") or not settings.script.is_file()):
        found.code.append("there is no script file, as in a notebook, so nothing says that the code is the same")
    return found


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


def refuse_unless_same(settings: Settings, found: Differences) -> None:
    folder = settings.folder
    doubts = found.code + found.unknown
    instead = f"name another folder, or pass {settings.overwriting}"
    if settings.continued:
        refuse_if_any(found.other, f"{CONTINUE} allows other code, but {folder} holds a different run:")
    refuse_if_any(
        found.other and found.other + doubts, f"{folder} holds a different run. Repeat its command, {instead}:"
    )
    going_on = f"To go on with it all the same, set {CONTINUE}={folder} for one launch"
    if not settings.allows_edits:
        refuse_if_any(found.code and doubts, f"{folder} holds a different run. {going_on}. Otherwise {instead}:")
        refuse_if_any(found.unknown, f"{folder} may hold a different run. {going_on}. Otherwise name another folder:")
    if doubts:
        warn(f"going on with the run in {folder}, although {'; '.join(doubts)}.")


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
