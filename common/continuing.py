"""A run that goes on takes its options from its folder, so a new default needs no switch for old runs."""

import json
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from common import data, options
from common.accelerator import HIDDEN, Settings, checksum, on_main, read_json, runs_to_continue
from common.data.decisions import StoredRun
from common.pretrained.runs import was_replaced

Values = dict[str, Any]


def take_decisions(args: Namespace, which_run: Values) -> None:
    """Gives `args` the options of the run that the command continues, and that run as `_continued` for the readers.

    `which_run` has the accelerator's arguments that say which run this is.
    """
    args._continued = None
    args._kept = {}
    asked = options.experiment(args)
    settings = Settings(**which_run, script=Path(args._parsing["file"]), argv=args._parsing["argv"], flags=set(asked))
    for run, kept, must_go_on in on_main(lambda: list(candidates(args, settings))):
        changed = {name: value for name, value in kept.items() if value != asked.get(name)}
        has_its_data = not run.digest or data.is_data_of(run, Namespace(**vars(args) | changed))
        if has_its_data or must_go_on:  # other data then stops the run, as its only difference
            vars(args).update(changed, _kept=kept, _continued=run if has_its_data else None)
            return


def candidates(args: Namespace, settings: Settings) -> Iterator[tuple[StoredRun, Values, bool]]:
    for folder, stored, taken in runs_to_continue(settings, partial(former_defaults, args)):
        theirs = stored["options"]
        if not (theirs.get("script") == args.script and stored["steps"]):
            continue
        # Reading other data under a run's columns or classes would be slow, and all in vain.
        if not (settings.named_folder or Path(theirs["data"]).resolve() == Path(args.data).resolve()):
            continue
        spec = read_json(folder / "model.json").get("spec")
        if not settings.must_go_on and was_replaced(theirs, spec):
            continue
        kept = {name: value for name, value in taken.items() if name not in args.given and HIDDEN not in repr(value)}
        if not args.global_batch_size and args.batch_size != theirs["batch_size"]:  # that is a batch for each process
            kept.pop("global_batch_size", None)
        # What the run has left as it was is a decision too, which a later rule for adapting must not undo.
        asked = options.experiment(args)
        given = {*args.given, *stored["given"]}
        kept |= {name: asked[name] for name in asked.keys() & theirs.keys() - given if asked[name] == theirs[name]}
        source = kept.get("data", args.data)
        yield StoredRun(folder, source, stored["data_digest"], spec), kept, settings.must_go_on


def former_defaults(args: Namespace, stored: Values, is_edited: bool) -> Values:
    """The run's values of what neither command has given, if defaults may have changed since.

    Under the same code, a default that differs was read from elsewhere, as from the environment. That is another run.
    """
    if stored.get("defaults") == defaults_digest() and not is_edited:
        return {}
    shaping = options.experiment(args)
    # A flag that the run did not know is as if no recipe had set it.
    plain = {name: value for name, value in args._parsing["plain"].items() if name in shaping}
    theirs = json.loads(json.dumps(plain, default=str)) | stored["options"]
    theirs["global_batch_size"] = stored["global_batch_size"]
    return {name: value for name, value in theirs.items() if name not in {*args.given, *stored["given"]}}


def defaults_digest() -> int:
    return checksum(Path(options.__file__).open("rb"))
