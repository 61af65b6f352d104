"""The flags that the training scripts share. Standard library only, so that --help answers at once."""

import argparse
import codecs
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from common.accelerator import first_to_say
from common.errors import warn

Recipes = dict[str, dict[str, Any]]

# The data and the global batch are compared by what they come to. The rest of these leave the steps as they are.
MAY_CHANGE = {"data", "epochs", "max_steps", "batch_size", "global_batch_size", "score_period", "best_by", "accept"}
DOUBTS = """
    sentinels wild-target row-numbers drift overlap stray-ids instances ignored-pixels several-labels gap-labels
    label-case absent-files
""".split()
ACCEPT_HELP = f"the doubted data is as it seems: {', '.join(DOUBTS)}"
LABEL_PATTERN_HELP = r"its first group finds the class in a file's name, as '^(\w+)\.' does in cat.0.jpg"


class StoredRun(NamedTuple):
    """The run in a named folder, and what it has decided."""

    folder: Path
    options: dict[str, Any]
    data_digest: str | None
    spec: dict[str, Any] | None  # its classes and sizes, or its columns. Format 1 wrote them only at its end.
    may_be_replaced: bool


class BaseRun(NamedTuple):
    """The run that --pretrained names."""

    spec: dict[str, Any]
    trained_on: Any  # its samples' hashes


@dataclass(repr=False)
class Context:
    """What goes with a command's options, and is none of them."""

    command: list[str] = field(default_factory=list)  # the script's file, and its arguments
    task: str | None = None
    models: Sequence[str] | None = None  # the script's own, if it also takes weights that are no run's
    bookkeeping: set[str] = field(default_factory=set)  # the flags that do not shape the run
    defaults: dict[str, Any] = field(default_factory=dict)  # without the recipe
    at_shared_default: set[str] = field(default_factory=set)  # neither the script nor the command has set these

    stored_run: StoredRun | None = None
    kept: dict[str, Any] = field(default_factory=dict)  # its options, once it is to go on
    base_run: BaseRun | None = None


def context_of(args: argparse.Namespace) -> Context:
    return vars(args).get("_context") or Context()


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        value = kind(text)
        if not (low <= value <= high and math.isfinite(value)):
            limits = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return value

    convert.__name__ = kind.__name__  # argparse names it in "invalid int value"
    return convert


COUNT = number(int, 1)
AMOUNT = number(float, 0)
FRACTION = number(float, 0, 1)


def image_size(text: str) -> list[int]:
    if not (match := re.fullmatch(r"([1-9]\d*)(?:[x×]([1-9]\d*))?", text.lower())):
        raise argparse.ArgumentTypeError(f"expected N or WIDTHxHEIGHT, not {text}")
    return [int(match[1]), int(match[2] or match[1])]


def encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"Python knows no encoding {name}") from None


def date_format(text: str) -> str:
    _, _, spelling = text.partition("=")
    directives = re.findall("%(.?)", spelling)
    if not directives or len(set(directives)) < len(directives) or not set(directives) <= set("aAbBdfHIjmMpSyYzZ"):
        raise argparse.ArgumentTypeError(f"expected COLUMN=FORMAT, such as 'sold=%d/%m/%Y', not {text}")
    return text


def label_pattern(text: str) -> str:
    try:
        groups = re.compile(text).groups
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text} is no regular expression: {error}") from None
    if not groups:
        raise argparse.ArgumentTypeError(f"put the part of {text} that is the class in parentheses")
    return text


def fold(text: str) -> list[int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)) or not 1 <= int(match[1]) <= int(match[2]) > 1:
        raise argparse.ArgumentTypeError(f"expected I/K, with I from 1 to K, not {text}")
    return [int(match[1]), int(match[2])]


def _criterion(text: str) -> str:
    if not re.fullmatch(r"(min|max):.+", text):
        raise argparse.ArgumentTypeError(f"expected min:NAME or max:NAME, not {text}")
    return text


class Parser(argparse.ArgumentParser):
    """Flags override the recipe, and the recipe overrides the defaults given here."""

    def __init__(
        self,
        script: str,
        description: str | None,
        recipes: Recipes,
        scores: Sequence[str] = (),
        for_own_data: Sequence[str] = ("transfer", "table", "fast"),
    ) -> None:
        """`scores` are those that --best-by may name. Other data than the script's gets a recipe of `for_own_data`."""
        rows = (f"  {name}: " + " ".join(f"{k}={v}" for k, v in row.items()) for name, row in recipes.items())
        super().__init__(
            usage="accelerate launch [launch options] %(prog)s [options]",
            description=description,
            epilog="Every flag also works with underscores.\n\nrecipes:\n" + "\n".join(rows),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            conflict_handler="resolve",  # a script's own flag replaces one of ours
        )
        self._scores = scores
        self._for_own_data = for_own_data
        self._task: str | None = None
        self._models: Sequence[str] | None = None
        self._shared: set[str] = set()  # the flags whose defaults are set in this file
        self.recipes = recipes or {"reference": {}}
        self.fallbacks: dict[str, Any] = {"script": Path(script).stem}
        self._file = str(Path(script).absolute())
        self._default_recipe = "reference" if "reference" in self.recipes else next(iter(self.recipes))
        self._topics: dict[str, Any] = {}
        self._flags: list[argparse.Action] = []
        self._bookkeeping: list[argparse.Action] = []  # the flags that do not shape the run

        add = partial(self._shared_flag, topic="the run")
        add(
            "--recipe",
            self._default_recipe,
            "a named set of defaults, listed below; it follows --data",
            choices=list(self.recipes),
        )
        add(
            "--output-dir",
            None,
            "where the run lives; by default a folder under runs/",
            metavar="DIR",
            shapes_run=False,
        )
        add("--overwrite", False, "replace a different run in that folder", action="store_true", shapes_run=False)
        add("--epochs", 5, "passes over the training split", "--total-epochs", type=COUNT)
        add("--max-steps", None, "end the run after this many updates", type=COUNT)
        add("--batch-size", None, "the micro-batch: most samples per process in one forward pass", type=COUNT)
        add("--global-batch-size", None, "samples per update, on any number of processes", type=COUNT)
        add("--seed", 0, "fixes the first weights, the order and the augmentation", type=number(int, 0, 2**32 - 1))
        add("--bitwise", False, "the same bytes on any number of processes", action="store_true")
        add("--bitwise-threads", 1, "threads per process under --bitwise", type=COUNT)

        add = partial(self._shared_flag, topic="data")
        add("--data", "synthetic", "a Hub id, a local folder or file, or 'synthetic'", metavar="SOURCE")
        add("--limit-train", None, "use N training samples", type=COUNT)
        add("--limit-eval", None, "use N samples of each evaluation split", type=COUNT)
        add("--val-fraction", None, "share to hold out for validation; 0 holds out nothing", type=number(float, 0, 0.9))
        add("--workers", 0, "processes that fetch batches ahead", type=number(int, 0), shapes_run=False)

        add = partial(self._shared_flag, topic="optimisation")
        optimizers = ["sgd", "adam", "adamw", "muon", "muon-sgd"]
        add("--optimizer", "adam", "Muon trains kernels, and AdamW or SGD the rest", choices=optimizers)
        add("--lr", 1e-3, "peak learning rate", type=AMOUNT)
        add("--schedule", "constant", "how the learning rate falls", choices=["constant", "linear", "cosine"])
        add("--warmup", 0.0, "share of the steps over which the learning rate rises", type=FRACTION)
        add("--momentum", 0.0, "Nesterov momentum of sgd", type=FRACTION)
        add("--weight-decay", 0.0, "on weights, not on biases or norms", type=AMOUNT)

        add = partial(self._shared_flag, topic="saving and logging")
        add("--score-period", 1, "score every N epochs, and after the last", type=COUNT)
        add("--best-by", None, "picks the best weights: min:SCORE or max:SCORE", type=_criterion)
        add = partial(add, shapes_run=False)
        add("--checkpoint-period", 1, "save every N epochs", type=COUNT)
        add("--checkpoint-every-steps", None, "also save every N steps", type=COUNT)
        add("--checkpoint-minutes", 5.0, "also save when the last save is this old", type=AMOUNT)
        add("--keep-checkpoints", 3, "how many to keep", type=COUNT)
        add("--allow-changed-model", False, "go on with a run although the code differs", action="store_true")
        add("--log-every", 20, "steps per line of metrics.jsonl", type=COUNT)
        add("--log-with", None, "also report to an Accelerate tracker, such as tensorboard", metavar="NAME")
        add("--timeout", 600, "seconds to wait for a silent process", type=COUNT)

    def flag(
        self,
        name: str,
        default: Any,
        help: str,
        *aliases: str,
        topic: str = "this script",
        shapes_run: bool = True,
        **details: Any,
    ) -> None:
        """One that does not shape the run may differ when the run is continued."""
        if "type" in details:
            details.setdefault("metavar", {"int": "N", "Path": "PATH"}.get(details["type"].__name__, "X"))
        if topic not in self._topics:
            self._topics[topic] = self.add_argument_group(topic)
        action = self._topics[topic].add_argument(name, *aliases, default=argparse.SUPPRESS, help=help, **details)
        self.fallbacks[action.dest] = default
        self._flags.append(action)
        self._shared.discard(action.dest)
        if not shapes_run:
            self._bookkeeping.append(action)

    def _shared_flag(self, *args: Any, **details: Any) -> None:
        self.flag(*args, **details)
        self._shared.add(self._flags[-1].dest)

    def clipping_flag(self) -> None:
        self._shared_flag("--clip-grad", None, "the largest gradient norm", type=AMOUNT, topic="optimisation")

    def min_steps_flag(self) -> None:
        add = partial(self._shared_flag, topic="optimisation")
        add("--min-steps", 1, "without --epochs, a small data set is repeated to make N steps", type=COUNT)

    def image_flags(self) -> None:
        add = partial(self._shared_flag, topic="data")
        add("--image-size", None, "what images are resized to: N or WIDTHxHEIGHT", type=image_size, metavar="SIZE")
        add("--image-column", None, "of Hub or Parquet data; detected if not given", metavar="NAME")
        add("--label-column", None, "the labels or masks, likewise", "--mask-column", metavar="NAME")
        add("--mean", None, "subtracted from pixels in 0-1: one value, or one per channel", type=float, nargs="+")
        add("--std", None, "divides them", type=number(float, 1e-6), nargs="+")
        self._reader_flags()
        self._shared_flag("--label-smoothing", 0.0, "of the training loss", type=FRACTION, topic="optimisation")
        add = partial(self._shared_flag, topic="augmentation")
        add("--flip", False, "mirror half of the images", action=argparse.BooleanOptionalAction)
        add("--rotate", False, "quarter turns and mirrors, for images with no upright", action="store_true")
        add("--shift", 0.0, "move by up to this share of a side", type=FRACTION)
        add("--zoom", 0.0, "enlarge or shrink by a factor of up to 1 + X", type=AMOUNT)
        add("--crop", 1.0, "train on random windows, with this share of each side", type=number(float, 0.05, 1))
        add("--jitter", 0.0, "vary brightness, contrast and saturation by this share", type=FRACTION)
        add("--erase", 0.0, "blank a rectangle with this share of each side", type=FRACTION)

    def classifier_flags(self) -> None:
        self._task = "classification"
        add = partial(self._shared_flag, topic="data")
        add("--labels", None, "tables of file names and labels, for a flat folder", nargs="+", metavar="FILE")
        add("--label-pattern", None, LABEL_PATTERN_HELP, type=label_pattern, metavar="REGEX")
        add(
            "--resize",
            None,
            "cut out the centre, or stretch; by default, where a crop cuts much",
            choices=["crop", "stretch"],
        )
        add = partial(add, topic="optimisation")
        add("--class-balance", 0.0, "weigh each class by its frequency to the power -X", type=FRACTION)

    def mask_flags(self) -> None:
        self._task = "segmentation"
        add = partial(self._shared_flag, topic="data")
        add("--images", None, "paths under --data, such as 'photos/{split}/{id}.jpg'", metavar="PATTERN")
        add("--masks", None, "likewise, such as 'gt/{split}/*/{id}_labels.png'", metavar="PATTERN")
        add("--mask-threshold", None, "values from N up are the foreground", type=COUNT)
        add("--keep-255", False, "255 is a class, not unlabelled", action="store_true")

    def table_flags(self) -> None:
        self._task = "regression"
        add = partial(self._shared_flag, topic="data")
        add("--target", None, "the column to predict", metavar="COLUMN")
        add("--drop", [], "columns to leave out", nargs="+", action="extend", metavar="COLUMN")
        add("--categorical", [], "columns of codes, not amounts", nargs="+", action="extend", metavar="COLUMN")
        add("--decimal", None, "the decimal mark, . or , where a file leaves doubt", choices=[".", ","], metavar="MARK")
        add(
            "--missing",
            [],
            "values that stand for a gap: VALUE, or COLUMN=VALUE",
            nargs="+",
            action="extend",
            metavar="VALUE",
        )
        add(
            "--date-format",
            [],
            "how a column spells its dates, as in 'sold=%%d/%%m/%%Y'",
            nargs="+",
            action="extend",
            type=date_format,
            metavar="COLUMN=FORMAT",
        )
        add("--order-by", None, "hold out the latest rows by this column", metavar="COLUMN")
        add("--dates", True, "read dates as numbers", action=argparse.BooleanOptionalAction)
        self._reader_flags()

    def _reader_flags(self) -> None:
        add = partial(self._shared_flag, topic="data")
        add(
            "--encoding",
            None,
            "of text files that are not Unicode, such as cp1252",
            type=encoding,
            metavar="NAME",
        )
        add("--group-by", None, "hold out whole groups: a column, a regex on file names, or 'none'", metavar="X")
        add("--fold", None, "hold out fold I of K", type=fold, metavar="I/K")
        add(
            "--accept",
            [],
            ACCEPT_HELP,
            nargs="+",
            action="extend",
            choices=DOUBTS,
            metavar="NAME",
        )
        add("--check-data", False, "describe and draw the data, then end", action="store_true", shapes_run=False)

    def resnet_flags(self, models: list[str]) -> None:
        """`models` are the script's own values of its --model. Any other is timm's."""
        self._models = models
        add = partial(self._shared_flag, topic="model")
        add("--pretrained", None, "a run, a Hub id or a file of weights to start from, or 'none'", metavar="SOURCE")
        add("--sync-batchnorm", False, "share BatchNorm statistics between GPUs", action="store_true")

    def error(self, message: str) -> NoReturn:
        if first_to_say(message):
            super().error(message)
        self.exit(2)

    def _recipe_for(self, data: str | None) -> str:
        """The default one is for the script's own data, which may also lie where torchvision has downloaded it."""
        own = (None, "synthetic", self.recipes[self._default_recipe].get("data"))
        downloads = ("cifar-100-python", "meta", "FashionMNIST", "raw/train-images*", "train-images*-ubyte*")
        folder = Path(data or "").expanduser()
        if data in own or own[2] and any(next(folder.glob(each), None) for each in downloads):
            return self._default_recipe
        return next((name for name in self._for_own_data if name in self.recipes), self._default_recipe)

    def _show_defaults(self, words: list[str]) -> None:
        """Those of the recipe that the other flags choose."""
        choosing = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        choosing.add_argument("--recipe", nargs="?")
        choosing.add_argument("--data", nargs="?")
        chosen, _ = choosing.parse_known_args(words)
        name = chosen.recipe if chosen.recipe in self.recipes else self._recipe_for(chosen.data)
        values = self.fallbacks | self.recipes[name]
        unshown = ["recipe", "data"] if chosen.data else ["recipe"]
        if values.get("pretrained"):  # the weights set these
            unshown += ["model", "mean", "std"]
        for action in self._flags:
            if values[action.dest] and action.dest not in unshown:
                action.help = f"{action.help} ({name}: {values[action.dest]})"
        self.epilog = f"A recipe may adapt its values to the data's size. {self.epilog}"

    def resolve(self, argv: Sequence[str]) -> argparse.Namespace:
        spellings = {name.replace("_", "-"): name for name in self._option_string_actions}
        words = [re.sub(r"^--[\w-]+", lambda m: spellings.get(m[0].replace("_", "-"), m[0]), word) for word in argv]
        if not {"-h", "--help"}.isdisjoint(words):
            self._show_defaults(words)
        parsed = vars(self.parse_args(words))
        # `add_argument` brings defaults of its own, which must yield to the recipe.
        typed = [self._option_string_actions.get(word.split("=")[0]) for word in words]
        named = {a.dest for a in self._actions if a in typed or a.default is argparse.SUPPRESS or not a.option_strings}
        given = {name: value for name, value in parsed.items() if name in named}
        known = self.fallbacks.keys() | {action.dest for action in self._actions}
        name = given.get("recipe") or self._recipe_for(given.get("data"))
        if unknown := sorted(self.recipes[name].keys() - known):
            self.error(f"the recipe {name} sets {', '.join(unknown)}, but no flag has that name. Is it misspelt?")
        values = self.fallbacks | parsed | self.recipes[name] | {"recipe": name} | given
        args = argparse.Namespace(**values, given=sorted(given))
        if name == "reference" and "batch_size" in given and "global_batch_size" not in given and not args.bitwise:
            args.global_batch_size = None  # a batch for each process, as in the programs that this recipe replaces
        elif (
            "global_batch_size" in given and "batch_size" not in given and "global_batch_size" not in self.recipes[name]
        ):
            args.batch_size = None

        args._context = Context(
            [self._file, *argv],
            self._task,
            self._models,
            # One that a script has replaced has lost its option strings.
            bookkeeping={action.dest for action in self._bookkeeping if action.option_strings},
            defaults=self.fallbacks | parsed,
            at_shared_default=self._shared - self.recipes[name].keys() - parsed.keys(),
        )
        if args.bitwise and not (args.batch_size and args.global_batch_size):
            self.error("--bitwise needs both --global-batch-size and --batch-size: they fix the micro-batches")
        if getattr(args, "fold", None) and args.val_fraction == 0:
            self.error("--fold holds a fold out, and --val-fraction 0 nothing")
        if getattr(args, "label_pattern", None) and args.labels:
            self.error("give either --labels or --label-pattern")
        if getattr(args, "order_by", None) and args.group_by:
            self.error("give either --group-by or --order-by")
        if args.best_by and self._scores and args.best_by[4:] not in self._scores:
            self.error(f"--best-by {args.best_by}: the scores are {', '.join(self._scores)}")
        return args


def warn_of_idle(args: argparse.Namespace, **needs: str | None) -> None:
    """Each keyword is a flag, with what it would need to have an effect, or None if it has one."""
    needs.setdefault("momentum", None if args.optimizer.endswith("sgd") else "--optimizer sgd or muon-sgd")
    needs.setdefault("bitwise_threads", None if args.bitwise else "--bitwise")
    for name in (name for name in args.given if needs.get(name)):
        warn(f"--{name.replace('_', '-')} has no effect without {needs[name]}.")


def adapt(args: argparse.Namespace, values: dict[str, Any]) -> None:
    """Changes a recipe's values to suit the data. Flags that were given stay, and so does what a stored run had."""
    vars(args).update({name: value for name, value in values.items() if is_open(args, name)})


def is_open(args: argparse.Namespace, name: str) -> bool:
    """Whether `adapt` would change it."""
    return name not in args.given and name not in context_of(args).kept


def keep(args: argparse.Namespace, values: dict[str, Any]) -> None:
    """Takes a stored run's options, which `adapt` then leaves alone."""
    context_of(args).kept = values
    current = experiment(args)
    vars(args).update({name: value for name, value in values.items() if value != current.get(name)})


def left_at_shared_default(args: argparse.Namespace) -> set[str]:
    """A script may have changed one after parsing."""
    context = context_of(args)
    return {name for name in context.at_shared_default if getattr(args, name, None) == context.defaults[name]}


def experiment(args: argparse.Namespace) -> dict[str, Any]:
    """The options that shape the run, as they come back from JSON."""
    skipped = {"given", *context_of(args).bookkeeping}
    shaping = {name: value for name, value in vars(args).items() if name not in skipped and name[0] != "_"}
    return json.loads(json.dumps(shaping, default=str))
