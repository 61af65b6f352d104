"""What every checkpoint of a start says of its run, and the results too."""

import contextlib
import hashlib

import torch
from accelerate import Accelerator
from torch.optim.lr_scheduler import LambdaLR

from .. import code, notebook, secrets
from ..batches import data_sketch
from ..batches.loader import Loader
from ..errors import UserError
from ..processes.exchange import exchange
from ..processes.group import from_main, on_main
from ..saving.state import TrainingState
from ..settings import Settings, guessed_secrets
from ..steps.position import Length
from ..steps.prepared import Prepared
from . import lookup
from .metrics_log import Row, plain


def describe(
    accelerator: Accelerator,
    settings: Settings,
    prepared: Prepared,
    state: TrainingState,
    loader: Loader,
    length: Length,
) -> Row:
    """Every process reads its data, and all stop if that differs."""
    samples = len(loader.dataset)  # type: ignore[arg-type]
    first_states = sorted(repr(each.state_dict()) for each in state.schedulers())
    if len(set(exchange(repr(settings.facts.get("data_digest"))))) > 1:
        raise UserError(f"{data_sketch.OTHER_DATA} their data_digest differs.")
    sketched = [] if "data_digest" in settings.facts else dict.fromkeys([loader, *prepared.loaders])
    cell = notebook.running_cell() if settings.is_interactive else None
    cells = {"running": cell, "names": notebook.definitions()} if settings.is_interactive else None
    return {
        "script": settings.script.stem,
        "seed": prepared.seed,
        "planned_steps": length.updates,
        "planned_epochs": length.epochs.count,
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
        "guessed_secrets": guessed_secrets(settings.hidden),
        "code": on_main(lambda: code.describe(settings.script)),
        "settings_files": from_main(settings.settings_files(cell)),
        "opening_cell": settings.cell,
        "notebook": from_main(cells),
        "data_sketches": data_sketch.agreed_sketches(list(sketched)),
        "launch": lookup.Launch.id,
        "place_in_launch": lookup.place_in_launch(settings),
    } | secrets.hidden(settings.facts)


def describe_optimizer(optimizer: torch.optim.Optimizer) -> Row:
    groups = [group | {"params": len(group["params"])} for group in optimizer.param_groups]
    return {"type": type(optimizer).__name__, "groups": plain(groups)}


def some_rates(scheduler: LambdaLR, length: Length) -> list[str]:
    """Its state does not hold its functions. They may be defined for the epochs alone."""
    rates = []
    with contextlib.suppress(LookupError, ArithmeticError, ValueError):
        for step in 1, length.epochs.count - 1, length.updates // 2, length.updates - 1:
            rates += [f"{float(rule(step)):.9g}" for rule in scheduler.lr_lambdas]
    return rates


def platform(accelerator: Accelerator) -> str:
    on_gpu = accelerator.device.type == "cuda"
    processor = torch.cuda.get_device_name() if on_gpu else torch.backends.cpu.get_cpu_capability()
    return f"{processor} with torch {torch.__version__} and mixed precision '{precision(accelerator)}'"


def precision(accelerator: Accelerator) -> str:
    return accelerator.mixed_precision if accelerator.native_amp else "no"
