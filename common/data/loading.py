"""From --data to `Data`: pick the source's reader, prepare it once per machine, and map the result."""

import contextlib
import hashlib
import json
import os
import re
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import PartialState
from accelerate.utils import gather_object

from common.accelerator import as_json, on_main, once_per_machine, printable, read_json, say, table
from common.data import baseline, cache, checks, decisions, effects, folders, hub, linear, outputs, summary, synthetic
from common.data.images import reader as classification
from common.data.masks import reader as segmentation
from common.data.read_options import ReadOptions
from common.data.splits import Arrays, Data, Split, _agreed, cut_splits, noted_hashes
from common.errors import UserError, warn
from common.options import StoredRun, context_of, keep

CUTTING = ("val_fraction", "least_held_out", "limit_train", "fold", "accept")  # only a table's scaling follows these
MOST_SHOWN = 100  # classes

Stored = tuple[dict[str, Arrays], dict[str, Any]]  # the splits' arrays, and what the reader has noted of them


def load_images(args: Namespace, channels: int, synthetic_classes: int) -> Data:
    _check_normalisation(args, channels)
    return _load(args, "classification", lambda options: _images(options, channels, synthetic_classes))


def load_segmentation(args: Namespace, adapt: Callable[[Data], None] | None = None) -> Data:
    """`adapt` may suit `args` to the data, before --check-data draws it."""
    _check_normalisation(args, 3)
    return _load(args, "segmentation", _masks, adapt)


def load_table(args: Namespace) -> Data:
    return _load(args, "regression", _table)


def load_for_model(args: Namespace, card: dict[str, Any]) -> Data:
    """Reads data to score a run on: `card` is its model.json. All splits are whole, and in `evaluation`."""
    options = ReadOptions.of(args, card["spec"], is_scoring=True, run_digest=card["data_digest"])
    stored, record = _for_model(options)
    _raise_doubts(options, record)
    splits = [Split(name, arrays, np.arange(len(arrays["targets"]))) for name, arrays in stored.items()]
    return _agreed(Data(options.data, record["spec"], record["digest"], splits[0], splits, task=card["task"]))


def as_the_run_cut(data: Data, args: Namespace, card: dict[str, Any]) -> tuple[Split, list[Split]]:
    """The training and evaluation splits of a run's own data, with its hold-out and limits."""
    return decisions.stored_cut(Path(card["folder"]), {split.name: split.arrays for split in data.evaluation}, args)


def _for_model(options: ReadOptions) -> Stored:
    spec = options.model_spec or {}
    if "columns" in spec:
        return _table(options)
    return _masks(options) if "mask_ids" in spec else _images(options, spec["channels"], len(spec["classes"]))


def _images(options: ReadOptions, channels: int, synthetic_classes: int) -> Stored:
    if options.data == "synthetic":
        return _generated(options, *synthetic.patterns(options.image_size or [96, 96], channels, synthetic_classes))
    return _cached(
        options, ["images", channels], lambda writer, source: classification.decode(writer, source, options, channels)
    )


def _masks(options: ReadOptions) -> Stored:
    if options.data == "synthetic":
        return _generated(options, *synthetic.shapes(options.image_size or [64, 64], options.ignore_index))
    return _cached(options, ["masks"], lambda writer, source: segmentation.decode(writer, source, options))


def _table(options: ReadOptions) -> Stored:
    if options.data == "synthetic":
        return _generated(options, *synthetic.rows())
    from common.data.tables import reader as tabular  # pandas is slow to import

    return _cached(options, ["table"], lambda writer, source: tabular.decode(writer, source, options))


def _generated(options: ReadOptions, stored: dict[str, Arrays], spec: dict[str, Any]) -> Stored:
    if options.model_spec not in (None, spec):
        raise UserError("this model was not trained on the generated data, so it cannot be scored on it.")
    digest = "synthetic-" + hashlib.sha256(repr(spec).encode()).hexdigest()[:8]
    return stored, {"spec": spec, "digest": digest, "origins": dict.fromkeys(stored, "generated"), "notes": []}


def _cached(options: ReadOptions, kind: list[Any], decode: Callable[[cache.Writer, hub.Source], None]) -> Stored:
    name = options.data
    unused = {"data": "", "limit_eval": None, "run_digest": None} | ({} if options.target else dict.fromkeys(CUTTING))
    identity = [*kind, vars(options) | unused]

    def as_first_read(place: Any, version: str = "*") -> Path | None:
        """A run that goes on need not decode its data again."""
        first = vars(options) | unused | {"model_spec": None, "is_scoring": False}
        return cache.find([*kind, first, place], version, options.run_digest) if options.run_digest else None

    def prepare() -> Path:
        path = Path(name).expanduser()
        if path.exists():
            sources = [path, *classification.label_files(options)]
            version = cache.fingerprint(state for each in sources for state in folders.file_states(each))
            entry = as_first_read(path.resolve(), version)
            return entry or cache.find_or_build([*identity, path.resolve()], version, lambda new: decode(new, path))
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:.+)?", name) or path.suffix.lower() in folders.TABLE_SUFFIXES:
            raise UserError(f"--data {name}: no such file or folder in {os.getcwd()}. {hub.REMEDY}")
        if entry := as_first_read(name):
            return entry
        try:
            source = hub.HubDataset.newest(name)
        except hub.Unreachable:
            entry = cache.find([*identity, name])
            downloaded = hub.HubDataset.downloaded(name)
            if not (entry or downloaded):
                raise
            warn(f"cannot reach the Hub, so {name} is as it was when last downloaded.")
            if entry:
                return entry
            assert downloaded
            source = downloaded
        return cache.find_or_build([*identity, name], source.revision, lambda writer: decode(writer, source))

    return cache.open_entry(once_per_machine(prepare))


def _raise_doubts(options: ReadOptions, record: dict[str, Any]) -> None:
    """Those about a run's own data were settled when it began."""
    if record["digest"] != options.run_digest:
        options.settle(record.get("doubts", []))
    if PartialState().is_main_process:
        for note in record["notes"]:
            warn(note)


def _load(
    args: Namespace, task: str, read: Callable[[ReadOptions], Stored], adapt: Callable[[Data], None] | None = None
) -> Data:
    """Cuts the splits, checks them, and says what was understood."""
    context = context_of(args)
    run = context.stored_run
    if run and (found := _read_as(run, args, read)):
        keep(args, run.options)
        options, (stored, record) = found
    else:
        context.stored_run = run = None
        options = _fresh_options(args)
        stored, record = read(options)
    _raise_doubts(options, record)
    splits = decisions.stored_cut(run.folder, stored, args) if run else cut_splits(stored, options)
    data = _agreed(Data(options.data, record["spec"], record["digest"], *splits, task=task))
    # Another processor may judge a near copy otherwise.
    all_splits = [data.train, *data.evaluation]
    main_rows = on_main(lambda: [split.rows for split in all_splits])
    for split, rows in zip(all_splits, main_rows):
        split.rows = rows
    is_held_out = bool(data.evaluation) and data.evaluation[0].arrays is data.train.arrays
    data.holds_out_latest = is_held_out and "trait_order" in data.train.arrays and not options.fold
    if context.base_run:
        data.seen_before = context.base_run.trained_on
    _leave_out_seen(data)
    effects.cross_fit(data, is_fitted_elsewhere=bool(context.base_run))
    data.line = on_main(lambda: linear.fit(data.train)) if task == "regression" else None
    data.summary, data.baseline = on_main(lambda: _inspect(data, options, record))
    if run:
        folder = run.folder
        described, data.seen_before = on_main(lambda: (read_json(folder / "data.json"), noted_hashes(folder)))
        data.summary = described if "splits" in described else data.summary
    if adapt:
        adapt(data)
    if getattr(args, "check_data", False):
        on_main(lambda: _write_check(data, args))
        raise SystemExit(0)
    return data


def _fresh_options(args: Namespace) -> ReadOptions:
    """A --pretrained run keeps its columns, or its classes if they cover the data's."""
    base = context_of(args).base_run
    if base and "columns" in base.spec:
        return ReadOptions.of(args, base.spec)
    return ReadOptions.of(args, earlier_spec=base.spec if base else None)


def _read_as(
    run: StoredRun, args: Namespace, read: Callable[[ReadOptions], Stored]
) -> tuple[ReadOptions, Stored] | None:
    """As the run has read its data, if that gives its samples."""
    base_columns = _fresh_options(args).model_spec
    has_same_start = run.options.get("pretrained_checksum") == getattr(args, "pretrained_checksum", None)
    if run.may_be_replaced and not (has_same_start and base_columns in (None, run.spec)):
        return None
    its_args = Namespace(**vars(args) | run.options)
    options = ReadOptions.of(its_args, run.spec or base_columns, is_scoring=True, run_digest=run.data_digest)
    found = None
    with contextlib.suppress(UserError):  # it has other columns or classes. Any other fault is met again.
        found = read(options)
    is_its_own = bool(found and found[1]["digest"] == run.data_digest)
    return (options, found) if all(gather_object([is_its_own])) and found else None


def _leave_out_seen(data: Data) -> None:
    """The run that this one starts from must not have trained on what is scored now."""
    for number, split in enumerate(data.evaluation):
        data.evaluation[number] = rest = split.without(data.seen_before)
        if not len(rest):
            raise UserError(f"the --pretrained run has trained on every sample of the {split.name} split.")
        if len(rest) < len(split):
            rest.origin += f", without {len(split) - len(rest):,} that the --pretrained run trained on"


def _inspect(data: Data, options: ReadOptions, record: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The summary and the baseline."""
    counts = summary.class_counts(data)
    described = summary.describe(data, counts, record.get("origins", {}), record.get("skipped", []))
    say(summary.as_lines(described, data.task))
    warnings = []
    is_settled = data.digest == options.run_digest
    findings = () if is_settled else checks.findings(data, counts, options)
    for finding in findings:
        if finding.fatal:
            raise UserError(f"in {options.data}, {finding.text}")
        if finding.accept:
            options.settle([(finding.accept, finding.text)])
        else:
            warnings.append(finding.text)
            warn(finding.text)
    answer = baseline.trivial_answer(data, counts)
    found = {"answer": answer, "scores": baseline.by_split(data, answer)}
    found["linear"] = baseline.by_split(data, data.line) if data.line else {}
    return described | {"warnings": record["notes"] + warnings}, found


def _write_check(data: Data, args: Namespace) -> None:
    from common.data.preview import draw  # matplotlib is slow to import

    folder = Path(args.output_dir or f"runs/{args.script}-data").expanduser()
    has_run = (card := folder / "model.json").exists()
    if has_run and json.loads(card.read_bytes()).get("spec") != data.spec:
        raise UserError(f"{folder} holds a run on other data. Choose another --output-dir.")
    files = {folder / "data.png": draw(data, args)}
    if not has_run:
        files[folder / "data.json"] = as_json(data.summary)
        files[folder / "held_out.json"] = as_json(data.held_out_names())
    if counts := data.summary.get("counts_by_split"):
        rows = [{"class": name} | {split: counts[split][name] for split in counts} for name in data.spec["classes"]]
        print(printable(table(rows[:MOST_SHOWN])))
    outputs.refuse_foreign(files, args.overwrite)
    for path, content in files.items():
        outputs.write(path, content)
    print(f"Wrote {', '.join(path.name for path in files)} to {folder}")


def _check_normalisation(args: Namespace, channels: int) -> None:
    for flag, values in ("--mean", args.mean), ("--std", args.std):
        if values and len(values) not in (1, channels):
            raise UserError(f"{flag} has {len(values)} values, and the images have {channels} channels.")
