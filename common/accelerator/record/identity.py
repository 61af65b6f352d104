"""Which run this is. The same run has the same config, and `epochs()` is handed the same loader and optimizers."""

import hashlib
from typing import Any

import torch
from accelerate import Accelerator
from torch.optim.lr_scheduler import LambdaLR

from .. import formats
from ..batches.loader import Loader
from ..batches.probe import probe
from ..errors import UserError, refuse_if_any, warn
from ..processes.group import on_main
from ..run.position import Length
from ..saving.state import TrainingState
from ..settings import Settings, differences
from .folder import ResumePoint
from .metrics_log import Row, plain

# These choose an implementation, which may follow the device.
NO_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")


def describe(accelerator: Accelerator, settings: Settings, state: TrainingState, loader: Loader, length: Length) -> Row:
    """What every checkpoint of this start says, and the results too."""
    samples = len(loader.dataset)  # type: ignore[arg-type]
    first_states = sorted(repr(each.state_dict()) for each in state.schedulers())
    metadata = {
        "script": settings.script.stem,
        "planned_steps": length.updates,
        "planned_epochs": len(length.epochs),
        "schedule_steps": length.updates,
        "global_batch_size": loader.total_batch_size,
        "train_samples": samples,
        # Whatever, beside the config, decides which samples make up which step.
        "shape": {
            "the loader's batch size": loader.total_batch_size,
            "the loader's length": loader.length,
            "the data set's length": samples,
            "gradient_accumulation_steps": length.accumulation,
            "bitwise": settings.bitwise and f"on, with passes of {settings.micro_batch}",
        },
        "platform": platform(accelerator),
        "optimizers": [describe_optimizer(each) for each in state.optimizers],
        "schedulers": hashlib.sha256(repr(first_states).encode()).hexdigest()[:16],  # tells what they were built for
    }
    metadata["data_probe"] = None if "data_digest" in settings.facts else on_main(lambda: probe(loader))
    return metadata | settings.facts


def describe_optimizer(optimizer: torch.optim.Optimizer) -> Row:
    groups = [group | {"params": len(group["params"])} for group in optimizer.param_groups]
    return {"type": type(optimizer).__name__, "groups": plain(groups)}


def platform(accelerator: Accelerator) -> str:
    on_gpu = accelerator.device.type == "cuda"
    processor = torch.cuda.get_device_name() if on_gpu else torch.backends.cpu.get_cpu_capability()
    return f"{processor} with torch {torch.__version__} and mixed precision '{precision(accelerator)}'"


def precision(accelerator: Accelerator) -> str:
    return accelerator.mixed_precision if accelerator.native_amp else "no"


def refuse_other_run(settings: Settings, metadata: Row, earlier: Row) -> None:
    """`earlier` is a checkpoint's progress, or a finished run's results."""
    folder = "--output-dir" if settings.config_is_flags else "folder"
    heading = f"{settings.run_dir} holds a different run. Repeat its command, or choose another {folder}"
    ours = named(settings, settings.config)
    theirs = named(settings, earlier.get("flags") or earlier["options"])
    hint = "" if settings.config_is_flags else ". Keys that leave the result as it is belong in may_change="
    refuse_if_any(differences(ours, theirs, "in that run"), f"{heading}{hint}:")

    found = []
    if metadata.get("data_digest") != earlier.get("data_digest"):
        found.append(f"{metadata.get('data', 'the data set')} gives other samples than {earlier.get('data')} gave")
    found += differences(metadata["shape"], earlier.get("shape") or metadata["shape"], "in that run")
    for number, (now, before) in enumerate(zip(metadata["optimizers"], earlier.get("optimizers", [])), 1):
        found += optimizer_differences(f"optimizer {number}", now, before)
    refuse_if_any(found, f"{heading}:")
    schedulers = metadata.get("schedulers"), earlier.get("schedulers", formats.NO_SCHEDULERS)
    same_length = metadata.get("schedule_steps") == earlier.get("schedule_steps")
    if same_length and schedulers[0] != schedulers[1] and formats.NO_SCHEDULERS not in schedulers:
        warn(f"a scheduler has other settings than in the run in {settings.run_dir}, which keeps its own.")
    probes = metadata["data_probe"], earlier.get("data_probe")
    if all(probes) and probes[0] != probes[1]:
        warn(f"the data sets give other samples than they gave to the run in {settings.run_dir}. Have they changed?")


def named(settings: Settings, config: Row) -> Row:
    binding = settings.binding(config)
    if not settings.config_is_flags:
        return binding
    return {name if name == "script" else f"--{name.replace('_', '-')}": value for name, value in binding.items()}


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


def is_finished(settings: Settings, metadata: Row, earlier: ResumePoint) -> bool:
    """Whether the folder has the result that is asked for. Refuses a length that it cannot have."""
    _, progress, results = earlier
    path = settings.run_dir
    asked = metadata["planned_steps"]
    if results:
        same_epochs = results.get("planned_epochs") in (None, metadata["planned_epochs"])
        same_length = same_epochs and results.get("planned_steps") == asked
        if same_length or results["steps"] == asked or results.get("ended_early"):
            if progress and progress["steps"] > results["steps"]:
                warn(f"{path} also has a newer checkpoint, of step {progress['steps']:,}, from a longer command.")
            return True
    done = max((each["steps"] for each in (progress, results) if each), default=0)
    if done > asked:
        raise UserError(
            f"the run in {path} has done {done:,} steps, and this command asks for only {asked:,}. "
            "Ask for more, or choose another folder."
        )
    if results and not progress and not results.get("has_final_state"):
        raise UserError(f"{path} has no whole checkpoint to go on from. Choose another folder.")
    return False


def check_continuation(settings: Settings, metadata: Row, progress: Row, state: TrainingState) -> None:
    def changed(name: str) -> Any:
        return progress.get(name, metadata[name]) != metadata[name]

    stretchable = all(isinstance(each, LambdaLR) for each in state.schedulers())
    if changed("schedule_steps") and changed("schedulers") and not stretchable:
        raise UserError(
            f"the scheduler saved in {settings.run_dir} was built for {progress['schedule_steps']:,} steps, and "
            f"cannot be stretched to {metadata['schedule_steps']:,}, as a LambdaLR could. Choose another folder."
        )
    if changed("platform") and settings.bitwise:
        warn(f"bitwise ran on {progress['platform']}, and now on {metadata['platform']}: the bytes may differ.")
