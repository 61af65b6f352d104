"""What earlier releases stored, brought to today's form as it is read. No other module asks for a version.

Format 1 had one model and one optimizer, and kept the log in its checkpoints. Format 2 had no position. In formats 1
and 2, and at first in format 3, the shipped scripts set their learning rates without a scheduler. Format 4 added the
code's syntax, the data's sketch and the script's variables, and changed some of the shipped scripts' defaults.
Formats 2 to 4 kept copies of the code, and format 4 took its digests of the code with the secrets hidden.
"""

import contextlib
import hashlib
import importlib.util
import json
import re
from pathlib import Path
from typing import Any

from . import code, secrets
from .errors import UserError
from .files import checksum, read_json
from .settings import flag_names, guessed_secrets

FORMAT_VERSION = 5  # of checkpoints, model.json and results.json
SCRIPT_SCOPE = "the script"  # of its global variables
FIRST_IN_LAUNCH = {"runs": 0, "with_its_config": 0}
NO_SCHEDULERS = hashlib.sha256(b"[]").hexdigest()[:16]
# The flags under which today's readers parse as those of formats 1 to 3 did.
FORMER_FLAGS = {"group_by": "none", "encoding": "cp1252"}
# The digests of the shipped scripts as formats 4 and 5 were released, and then as they computed them on Python 3.15.
RELEASED = {
    "cifar100": ("cb43b2ef36e3bd5f", "2a01ddead5a04e6c", "17d2096dad8a6c9a", "b8f027a201479d29"),
    "fashion_mnist": ("d0225d63950b623d", "d0225d63950b623d", "120e3735bfb29e66"),
    "segmentation": ("7ab90a05263ef867", "89477ae16128da69", "ab640f536b94e49e", "e28cd05af5022e04"),
    "regression": ("70dff75e98db6ff6", "82dac05bce10205c", "46df01eab8c701d7", "a1c800beedff440f"),
}
# They mean something in a record that has them, so no split's scores stand under them.
OPTIONAL_KEYS = set(
    """data data_digest data_probe split_digest best_step layers unsaved given journal flags title label description
    closing_note importance giving_away train_legend output linear_baseline intervals is_result
    is_stretchable weights_1""".split()
)
ALIASES = {"total_epochs": "epochs", "mask_column": "label_column"}

Stored = dict[str, Any]


def require_known(stored: Stored, path: Path) -> None:
    if stored["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format version {stored['format_version']}. Upgrade ddp-recipes to read it.")


def newest_step(run: Path) -> int:
    names = (path.name.removeprefix("step-") for path in run.glob("checkpoints/step-*"))
    return max((int(name) for name in names if name.isdecimal()), default=0)


def upgraded_record(record: Stored, folder: Path, script: Path, batches_per_epoch: int = 1) -> Stored:
    """A checkpoint's progress.json, or results.json. `script` is the one that wants to go on with it."""
    steps = record["steps"]
    epochs = (steps - 1) // batches_per_epoch  # each batch was a step, and checkpoints came before the scoring
    position = {"updates": steps, "batches": steps, "epochs": epochs}
    position["batches_in_epoch"] = steps - epochs * batches_per_epoch
    defaults: Stored = {
        "position": position,
        "shape": {"the global batch": record.get("global_batch_size")},
        "optimizers": [],
        "schedulers": NO_SCHEDULERS,
        "data_sketches": [{"spread": record["data_probe"]}] if record.get("data_probe") else [],
        "layers": [] if "layers" in record else stored_layers(folder),
        "versions": {},
        "unsaved": [],
        "has_variables": False,
        "guessed_secrets": None,
        "asked": {},
        "settings_files": {},
        "opening_cell": None,
        "notebook": None,
        "given": sorted(given_flags(record)),
        "place_in_launch": FIRST_IN_LAUNCH,
        "is_result": "train_seconds" in record,
    }
    defaults |= dict.fromkeys(["seed", "platform", "planned_epochs", "planned_steps", "schedule_steps"])
    defaults |= dict.fromkeys(
        ["data", "data_digest", "split_digest", "rates", "ended_early", "has_final_state", "best_step"]
    )
    if scheduled := record.get("schedule_steps"):
        defaults["planned_steps"] = min(scheduled, record["options"].get("max_steps") or scheduled)
    record = defaults | record | upgraded_origin(record, folder, script)
    record["shape"] = {name.replace("loader's batch size", "global batch"): x for name, x in record["shape"].items()}
    if record["guessed_secrets"] is not None:  # what an earlier rule had let through
        record["guessed_secrets"] = guessed_secrets(secrets.found_in(record["options"])) | record["guessed_secrets"]
    record["journal"] = dict(record.get("journal", {}))
    record["history"] = record["journal"].pop("rows", None)
    return record


def splits_of(results: Stored) -> Stored:
    """Each split's scores. At first they stood only beside the rest of results.json."""
    return results.get("splits") or {split: results[split] for split in results.get("scored_at_step", ())}


def stored_layers(folder: Path) -> list[Any]:
    """results.json leaves them to the checkpoints."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        return json.loads(max(folder.glob("checkpoints/*/progress.json")).read_bytes())["layers"]
    return []


def upgraded_card(card: Stored, results: Stored, folder: Path, script: Path) -> Stored:
    """model.json. `weights` has the final weights' step and checksum, as far as the release noted them."""
    telling = {"columns": "regression", "mask_ids": "segmentation", "image_size": "classification"}
    task = next((task for key, task in telling.items() if key in card.get("spec", {})), None)
    defaults: Stored = {"task": task, "layers": [], "output": None, "data_digest": None, "global_batch_size": 32}
    defaults["weights"] = {"step": results.get("steps"), "crc32": None} if card["format_version"] < 3 else None
    defaults |= {name: results[name] for name in ("data_digest", "global_batch_size", "weights") if name in results}
    return defaults | card | upgraded_origin(card, folder, script) | {"folder": str(folder)}


def upgraded_origin(record: Stored, folder: Path, script: Path) -> Stored:
    """The options and the code."""
    version = record.get("format_version", 1)
    options = record["options"] if version > 4 else upgraded_options(record)
    if version >= 4:
        is_ours = record.get("code", {}).get(code.SCRIPT, {}).get("digest") in RELEASED.get(script.stem, ())
        if is_ours and is_shipped(script):
            return {"options": options, "code": {}}
        return {"options": options, "code": unredacted(record["code"], folder, script)} if version == 4 else {}
    copies = {} if is_shipped(script) else record.get("sources", {})
    modules = {}
    for number, (path, digest) in enumerate(copies.items()):
        copy = folder / "source" / path
        found: Stored = {"digest": None, "flags": {}}
        for file in copy, copy.with_stem(f"{copy.stem}-{digest}"):
            with contextlib.suppress(OSError):
                found = code.digests(file.read_bytes())
        name = path.removesuffix(".py").replace("/", ".") if number else code.SCRIPT
        modules[name] = {"path": path} | found
    return {"options": options, "code": modules}


def upgraded_options(record: Stored) -> Stored:
    """A shipped script's run from before format 4 gains `reader_version`, also if format 4 has gone on with it."""
    options = dict(record.get("flags") or record["options"])
    if settings := options.pop("reader_settings", None):
        options["reader_version"] = 1 if "guesses" in settings else 2
    elif {"script", "recipe"} <= options.keys() and record.get("format_version", 1) < 4:
        options["reader_version"] = record.get("reading", 1)
    is_given = "val_fraction" in (record.get("given") or given_flags(record))
    if {"script", "recipe"} <= options.keys() and options.get("val_fraction") == 0 and not is_given:
        options["val_fraction"] = None  # today 0 holds nothing out
    if "reader_version" in options:
        former = FORMER_FLAGS | ({"dates": False} if "target" in options else {"resize": "crop"})
        options |= {name: value for name, value in former.items() if not options.get(name)}
    return options


def given_flags(record: Stored) -> set[str]:
    """Formats 2 and 3 noted only the command. Format 1 did not, so only a budget of steps counts as given there."""
    names = flag_names(record.get("command", "--max-steps").split())
    return {ALIASES.get(name, name) for name in names}


def unredacted(modules: code.Code, folder: Path, script: Path) -> code.Code:
    """A module whose file is the run's copy, but for the secrets, gets that file's digests."""
    found = dict(modules)
    for name, module in modules.items():
        copy = folder / "source" / module["path"]
        file = script if name == code.SCRIPT else script.parent / module["path"]
        for version in copy.parent.glob(f"{copy.stem}*.py"):
            text = version.read_bytes()
            digests = code.digests(text)["digest"], code.digests(text, skipped_field=None)["digest"]
            is_runs = secrets.HIDDEN.encode() in text and module["digest"] in digests
            pattern = secrets.with_wildcards(text.decode("latin-1"))
            if is_runs and file.is_file() and re.fullmatch(pattern, file.read_bytes().decode("latin-1")):
                found[name] = module | code.digests(file.read_bytes())
    return found


def is_shipped(script: Path) -> bool:
    """Such a script goes on with the runs of its earlier versions."""
    with contextlib.suppress(ImportError, AttributeError, OSError):
        ours: Any = importlib.util.find_spec(f"common.scripts.{script.stem}")
        return code.digests(Path(ours.origin).read_bytes()) == code.digests(script.read_bytes())
    return False


def unrecorded_files(run: Path) -> list[Path]:
    """Those of a run from before format 5 that show by their content that it wrote them."""
    marks = {
        "model.json": b'"format_version"',
        "results.json": b'"format_version"',
        "run.json": b'"starts"',
        "metrics.jsonl": b'{"step": ',
        "best.safetensors": b'"merit"',
        "report.png": b"ddp-recipes",
    }
    found = []
    for name, mark in marks.items():
        with contextlib.suppress(OSError), (run / name).open("rb") as file:
            if mark in file.read(2**20):
                found.append(run / name)
    noted = [read_json(run / name).get("weights") or {} for name in ("model.json", "results.json")]
    with contextlib.suppress(OSError):
        if checksum((run / "model.safetensors").open("rb")) in [each.get("crc32") for each in noted]:
            found.append(run / "model.safetensors")
    return found


def final_state_folders(checkpoints: Path, step: int) -> list[Path]:
    """Where a run that ended at no checkpoint has what its script held, today and in format 3."""
    return [checkpoints / f".final-{step}", checkpoints / "final"]


def lacks_scheduler(progress: Stored) -> bool:
    return bool(progress["data_digest"]) and progress["schedulers"] == NO_SCHEDULERS


def module_scope(name: str) -> str:
    return f"module {'__main__' if name == '__mp_main__' else name}"


def upgraded_variables(saved: Stored, progress: Stored) -> Stored:
    """Format 4 noted no checksum of what it could not save, and not the run's device.

    At first, a module's scope was named by its file.
    """
    lost = {key: (description, None) for key, description in saved.get("objects", {}).items()}
    lost |= dict.fromkeys(saved.get("iterators", ()), ("an iterator", None))
    saved = {"lost": lost, "device": None, "text_files": {}} | saved
    by_file = {Path(module["path"]).name: module_scope(name) for name, module in progress["code"].items()}
    by_file |= dict.fromkeys(
        [file for file, scope in by_file.items() if scope == module_scope(code.SCRIPT)], SCRIPT_SCOPE
    )
    by_file[f"{progress.get('script')}.py"] = SCRIPT_SCOPE

    def renamed(scope: str) -> str:
        file = scope.removeprefix("the module of ")
        return scope if file == scope else by_file.get(file, module_scope(code.SCRIPT))

    def in_node(node: Any) -> Any:
        match node:
            case "same as", (scope, *way):
                return "same as", (renamed(scope), *way)
            case str(kind), dict(nodes), *details:
                return kind, {name: in_node(each) for name, each in nodes.items()}, *details
        return node

    if any(renamed(scope) != scope for scope in saved["scopes"]):
        scopes = saved["scopes"].items()
        saved["scopes"] = {renamed(scope): {name: in_node(x) for name, x in nodes.items()} for scope, nodes in scopes}
        saved["lost"] = {(renamed(scope), *way): each for (scope, *way), each in saved["lost"].items()}
    return saved


def upgraded_state(rest: Stored, progress: Stored, schedules: dict[str, Stored]) -> Stored:
    """optimizer.pt. `schedules` are the states of the script's LambdaLR schedulers."""
    lists = ("loose", "groups", "trained", "modes", "gradients", "zero_gradients", "variables")
    rest = dict.fromkeys(lists, ()) | {"others": {}} | rest
    rest["variables"] = [upgraded_variables(each, progress) for each in rest["variables"]]
    if lacks_scheduler(progress) and not rest["others"] and len(schedules) == 1:
        rates = [group["lr"] for group in rest["optimizer"]["param_groups"]]
        place = {"last_epoch": progress["steps"], "_step_count": progress["steps"] + 1, "_last_lr": rates}
        rest["others"] = {name: state | place for name, state in schedules.items()}
    return rest
