"""Score a run on labelled data, and list the samples from worst to best.

python scripts/score.py runs/pets --data new-photos/ --output scores/
accelerate launch scripts/score.py runs/streets --data camvid/ --output scores/ --best
"""

import argparse
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from common import options


def parse_args(argv: Sequence[str]) -> Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("run_dir", type=Path, help="a training run's output folder")
    parser.add_argument("--data", required=True, metavar="SOURCE", help="as for training")
    parser.add_argument("--output", type=Path, required=True, help="a folder for scores.json, samples.csv, report.png")
    parser.add_argument("--best", action="store_true", help="use the best weights by validation score, not the last")
    parser.add_argument("--split", choices=["test", "validation", "train"], help="by default the first that is there")
    parser.add_argument("--probabilities", action="store_true", help="add a column p_CLASS for each class")
    parser.add_argument("--allow-changed-model", action="store_true", help="go on although the model was edited")
    parser.add_argument("--overwrite", action="store_true", help="replace files that are no earlier scores")
    reading = parser.add_argument_group("as in training, and by default the run's", argument_default=argparse.SUPPRESS)
    add = reading.add_argument
    add("--labels", nargs="+", metavar="FILE", help="tables of file names and labels; the run's only on its own data")
    add("--label-pattern", type=options.label_pattern, metavar="REGEX", help=options.LABEL_PATTERN_HELP)
    add("--image-column", metavar="NAME", help="the images' column in Hub or Parquet data")
    add("--label-column", metavar="NAME", help="the labels' or masks' column")
    add("--images", metavar="PATTERN", help="paths under --data, such as 'photos/{split}/{id}.jpg'")
    add("--masks", metavar="PATTERN", help="likewise, such as 'gt/{split}/{id}_labels.png'")
    add("--mask-threshold", type=options.COUNT, metavar="N", help="mask values from N up are the foreground")
    add("--ignore-index", type=options.number(int, 0, 65535), metavar="N", help="the mask id of unlabelled pixels")
    add("--target", metavar="COLUMN", help="the column of true values")
    add("--missing", nargs="+", metavar="VALUE", help="values that stand for a gap: VALUE, or COLUMN=VALUE")
    add("--decimal", choices=[".", ","], metavar="MARK", help="a table's decimal mark, . or , if in doubt")
    add("--encoding", type=options.encoding, metavar="NAME", help="of text files that are not Unicode, such as cp1252")
    add("--accept", nargs="+", choices=options.DOUBTS, metavar="NAME", help=options.ACCEPT_HELP)
    return parser.parse_args(argv)


if __name__ == "__main__":
    parse_args(sys.argv[1:])  # answers --help and typos before the slow imports

import math
from functools import partial

import torch
import torch.nn.functional as F

from common import Accelerator, tools, training
from common.augment import preprocess
from common.data import Data, Split, as_the_run_cut, baseline, load_for_model, trained_on
from common.errors import UserError, warn
from common.metrics import IGNORE, ClassificationMetrics, Metrics, RegressionMetrics, SegmentationMetrics

Row = tuple[Any, dict[str, Any]]  # what it is sorted by, and its cells


def labels(
    model: Any, metrics: Any, split: Split, batch: Any, gather: Any, probabilities: bool = False
) -> Iterator[Row]:
    images, truths, _ = batch
    logits = model.network(preprocess(images, model.args))
    per_sample = metrics.measure(logits, truths, images)
    *per_sample, all_chances = gather((*per_sample, logits.double().softmax(1)))
    metrics.add_measured(*per_sample)
    names = model.spec["classes"]
    for loss, truth, guess, _, chances in zip(*(each.tolist() for each in (*per_sample, all_chances))):
        cells = {"truth": names[truth], "prediction": names[guess], "confidence": f"{max(chances):.6f}"}
        cells["loss"] = f"{abs(loss):.6f}"
        cells |= {f"p_{name}": f"{chance:.6f}" for name, chance in zip(names, chances) if probabilities}
        yield (truth == guess, -loss), cells


def masks(model: Any, metrics: Any, split: Split, batch: Any, gather: Any) -> Iterator[Row]:
    images, truths, keys = batch
    logits = model.network(preprocess(images, model.args))
    losses = F.cross_entropy(logits, truths.long(), ignore_index=IGNORE, reduction="none")
    per_image = gather(metrics.measure(logits, truths, images, split.full_masks(keys), losses))
    metrics.add_measured(*per_image)
    for of_image in zip(*(each.split(1) for each in per_image)):
        alone = SegmentationMetrics(model.spec)
        alone.add_measured(*of_image)
        scores = {name: f"{alone.scores()[name]:.6f}" for name in ("miou", "pixel_accuracy")}
        if alone.sums["true"].any():
            yield alone.scores()["miou"], scores
        else:  # nothing in it is labelled, so it comes last
            yield 2, dict.fromkeys(scores, "")


def numbers(model: Any, metrics: Any, split: Split, batch: Any, gather: Any) -> Iterator[Row]:
    features, truths, _ = batch
    guesses, truths = gather((model.network(features).squeeze(1), truths))
    metrics.add(guesses, truths)
    target = model.spec["target"]
    for truth, guess in (torch.stack([truths, guesses], 1).double() * target["std"] + target["mean"]).tolist():
        yield -abs(guess - truth), {"truth": f"{truth:.7g}", "prediction": f"{guess:.7g}"}


TASKS: dict[str, tuple[type[Metrics], Any]] = {
    "classification": (ClassificationMetrics, labels),
    "segmentation": (SegmentationMetrics, masks),
    "regression": (RegressionMetrics, numbers),
}


def load(model: Any, given: dict[str, Any]) -> Data:
    """The run's tables or pattern of labels, and its decimal mark, are taken only for its own files."""
    is_own = Path(given.get("data", model.args.data)).resolve() == Path(model.args.data).resolve()
    forgotten = {} if is_own else {"labels": None, "label_pattern": None, "decimal": None}
    return load_for_model(Namespace(**vars(model.args) | forgotten | given), model.card)


def choose_split(data: Data, model: Any, wanted: str | None, run_dir: Path, accept: Sequence[str]) -> Split:
    """Without the samples that the run trained on, unless the training split is asked for."""
    splits = {split.name: split for split in data.evaluation}
    is_own = data.digest == model.card["data_digest"]
    if is_own:  # so its hold-out and limits apply
        train, scored = as_the_run_cut(data, model.args, model.card)
        splits = {split.name: split for split in (train, *scored)}
    name = wanted or next(name for name in ("test", "validation", "train") if name in splits)
    if is_own and not wanted and name == "train":
        raise UserError(f"the run held nothing of {data.source} out. To score what it trained on, pass --split train.")
    if name not in splits:
        raise UserError(f"{data.source} has no {name} split. It has: {', '.join(splits)}.")
    if is_own or wanted == "train":
        return splits[name]
    unseen = splits[name].without(tools.on_main(lambda: trained_on(run_dir, accept)))
    if not len(unseen):
        raise UserError(f"the run trained on every sample of {data.source}. To score them anyway, pass --split train.")
    if len(unseen) < len(splits[name]):
        warn(f"{len(splits[name]) - len(unseen):,} samples are left out, since the run trained on them.")
    return unseen


def write(folder: Path, model: Any, data: Data, split: Split, metrics: Metrics, scores: Any, rows: list[Any]) -> None:
    names = split.names() if split.has_files or model.task == "regression" else split.rows.tolist()
    files = split.has_files
    lines = [[Path(data.source, names[key]) if files else names[key], *cells.values()] for _, key, cells in rows]
    tools.write_csv(folder / "samples.csv", [["path" if files else "row", *rows[0][2]], *lines])
    label = "scored" if len(data.evaluation) == 1 and split.name == "train" else split.name
    results = {"options": model.card["options"], "data": data.source, label: scores}
    tools.write_output(folder / "report.png", tools.draw_scores(results, metrics, label))
    tools.write_output(folder / "scores.json", tools.as_json(scores))
    print(model.which_weights)
    if (answer := model.card.get("baseline_answer")) is not None:
        results["baseline"] = baseline.scores(model.task, model.spec, split, answer)
    print(tools.score_lines(results | {"intervals": {label: scores.intervals}}, [label]))
    print(f"Wrote scores.json, samples.csv and report.png to {folder}")


def main(args: Namespace) -> None:
    accelerator = Accelerator(config={"best": args.best, "split": args.split})
    model = tools.TrainedModel(
        args.run_dir, Path(__file__).parent, args.best, args.allow_changed_model, accelerator.device
    )
    if getattr(model.args, "bitwise", False):
        torch.set_num_threads(model.args.bitwise_threads)  # as in the run's own evaluation
    if (args.output / "model.json").exists() or args.output.resolve().is_relative_to(Path(args.data).resolve()):
        raise UserError(f"{args.output} is a run's folder, or lies in the data. Choose another --output.")
    outputs = [args.output / name for name in ("scores.json", "samples.csv", "report.png")]
    tools.on_main(lambda: tools.refuse_foreign(outputs, args.overwrite, inputs=[Path(args.data)]))
    data = load(model, {name: value for name, value in vars(args).items() if name in model.args})
    split = choose_split(data, model, args.split, args.run_dir, getattr(args, "accept", ()))

    kind, score = TASKS[model.task]
    if args.probabilities:
        if score is not labels:
            raise UserError("--probabilities is for classification runs.")
        score = partial(labels, probabilities=True)
    metrics = kind(model.spec)
    global_batch = model.card["global_batch_size"]
    loader = accelerator.prepare(training.evaluation_loader(accelerator, split, model.args.batch_size, global_batch))
    scored: list[Row] = []
    with tools.as_saved([model.network]):
        for batch in loader:
            scored += score(model, metrics, split, batch, accelerator.gather_for_metrics)
    if not math.isfinite(metrics.scores()["loss"]):
        raise UserError(f"the model in {args.run_dir} gives NaN or infinite values. Try --best.")
    scores = metrics.result()
    rows = sorted((badness, key, cells) for key, (badness, cells) in enumerate(scored))
    tools.on_main(lambda: write(args.output, model, data, split, metrics, scores, rows))
    accelerator.end_training()


if __name__ == "__main__":
    main(parse_args(sys.argv[1:]))
