"""A run in a named folder goes on with its own options, so a new default needs no switch for old runs."""

import json
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from common import options
from common.accelerator import (
    HIDDEN,
    Settings,
    edited,
    is_other_command,
    named_run,
    on_main,
    read_json,
    with_continued_folder,
)
from common.errors import UserError

Values = dict[str, Any]
WEIGHTS_OF_A_RUN = re.compile(r"checkpoints|(model|best|unfinished)(_\d+)?\.safetensors")


def take_decisions(args: Namespace, which_run: Values) -> None:
    """`which_run` has the accelerator's arguments that say which run this is.

    Under --overwrite the folder's run goes on only if the data is its own, so there the readers take its options.
    """
    context = options.context_of(args)
    settings = Settings.of(**which_run).described(options.experiment(args), command=context.command)
    context.stored_run = run = on_main(lambda: stored_run(args, settings))
    if run and not (run.may_be_replaced and run.data_digest):
        options.keep(args, run.options)


def stored_run(args: Namespace, settings: Settings) -> options.StoredRun | None:
    settings = with_continued_folder(settings)
    folder = settings.named_folder
    stored = named_run(settings)
    if folder:
        refuse_own_weights(args, folder)
    if not (folder and stored and stored["steps"] and stored["options"].get("script") == args.script):
        return None
    kept = decisions(args, settings, stored)
    may_be_replaced = not settings.must_go_on
    if may_be_replaced and is_other_command(settings.described(kept), stored):
        return None
    spec = read_json(folder / "model.json").get("spec")
    return options.StoredRun(folder, kept, stored["data_digest"], spec, may_be_replaced)


def refuse_own_weights(args: Namespace, folder: Path) -> None:
    if not getattr(args, "pretrained", None):
        return
    source = Path(args.pretrained).expanduser().resolve()
    if source.is_relative_to(folder.resolve()):
        inside = source.relative_to(folder.resolve())
        if not inside.parts or WEIGHTS_OF_A_RUN.fullmatch(inside.parts[0]):
            raise UserError(
                f"--pretrained {args.pretrained} is in the run's own folder, where this run would replace it. "
                "Choose another --output-dir."
            )


def decisions(args: Namespace, settings: Settings, stored: Values) -> Values:
    """The run's values of what neither command has given."""
    theirs = stored["options"]
    asked = options.experiment(args)
    adapted = {name for name, value in stored["asked"].items() if settings.config.get(name) == value}
    kept = {name: value for name, value in theirs.items() if name in adapted or name not in asked}
    given = {*args.given, *stored["given"]}
    kept |= {name: value for name, value in former_defaults(args, settings, stored).items() if name not in given}
    if not args.global_batch_size and args.batch_size != theirs["batch_size"]:  # that is a batch for each process
        kept.pop("global_batch_size", None)
    # What the run has left as it was is a decision too, which a later rule for adapting must not undo.
    kept |= {name: asked[name] for name in asked.keys() & theirs.keys() - given if asked[name] == theirs[name]}
    return {name: value for name, value in kept.items() if name not in args.given and HIDDEN not in repr(value)}


def former_defaults(args: Namespace, settings: Settings, stored: Values) -> Values:
    """Those of the shared flags, and of an edited script its own too.

    If an unedited script has another default, it has read that elsewhere, as from the environment. That is another run.
    """
    shaping = options.experiment(args)
    # A flag that the run did not know is as if no recipe had set it.
    plain = {name: value for name, value in options.context_of(args).defaults.items() if name in shaping}
    theirs = json.loads(json.dumps(plain, default=str)) | stored["options"]
    if not stored["code"] or edited(stored["code"], settings.script):
        return theirs | {"global_batch_size": stored["global_batch_size"]}
    shared = options.left_at_shared_default(args)
    return {name: theirs[name] for name in shared.intersection(stored.get("at_shared_default", shared), theirs)}
