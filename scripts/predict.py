"""Use a run on new input: one image, a folder of images, or a table.

python scripts/predict.py runs/pets photos/ --output labels.csv
python scripts/predict.py runs/streets frames/ --output masks/ --overlays overlays/
python scripts/predict.py runs/prices houses.csv --output priced.csv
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
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("run_dir", type=Path, help="a training run's output folder")
    parser.add_argument("input", type=Path, help="an image, a folder of images, or a CSV, TSV or Parquet file")
    parser.add_argument("--output", type=Path, required=True, help="a CSV file, or for segmentation a folder")
    parser.add_argument("--best", action="store_true", help="use the best weights by validation score, not the last")
    parser.add_argument("--probabilities", action="store_true", help="add a column p_CLASS for each class")
    parser.add_argument("--overlays", type=Path, metavar="DIR", help="also draw each mask in colour over its image")
    parser.add_argument("--longest-side", type=options.COUNT, metavar="N", help="segment at up to this size, in tiles")
    parser.add_argument("--allow-changed-model", action="store_true", help="go on although the model was edited")
    parser.add_argument("--overwrite", action="store_true", help="replace files that are no earlier predictions")
    parser.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="a table's decimal mark, if in doubt")
    parser.add_argument("--missing", nargs="+", default=[], metavar="VALUE", help="more values that stand for a gap")
    parser.add_argument(
        "--encoding", type=options.encoding, metavar="NAME", help="if not Unicode; by default the run's"
    )
    doubts = "the doubted data is as it seems: drift, sentinels"
    parser.add_argument("--accept", nargs="+", default=[], metavar="NAME", help=doubts)
    return parser.parse_args(argv)


if __name__ == "__main__":
    parse_args(sys.argv[1:])  # answers --help and typos before the slow imports

import contextlib
import io
import os

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

from common import tools
from common.data import image_files, image_reader, own_size, read_images, read_rows
from common.errors import UserError, refuse_if_any
from common.metrics import class_map
from common.tools import TrainedModel

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def on_images(model: TrainedModel, files: list[Path], problems: list[str]) -> Iterator[tuple[Path, Any, Tensor]]:
    """Yields each readable file with its own size and its logits."""
    for paths, pixels, sizes in read_images(model.card, files, problems):
        yield from zip(paths, sizes, model.logits(torch.from_numpy(pixels)))


def class_maps(model: TrainedModel, files: list[Path], longest: int | None, problems: list[str]) -> Iterator[Any]:
    """Each file with its labels, at its own size. With `longest`, the image is shrunk only that far, and tiled."""
    if not longest:
        for file, (width, height), logits in on_images(model, files, problems):
            yield file, class_map(logits, height, width).cpu().numpy()
        return
    for file in files:
        try:
            own = own_size(file)
            pixels = image_reader(model.card, shrunk(own, longest))(file)[0]
        except ValueError as error:
            problems.append(f"{file}: {error}")
            continue
        labels = tools.class_map_in_tiles(model.logits, torch.tensor(pixels), model.spec["image_size"])
        yield file, np.asarray(Image.fromarray(labels).resize(own, Image.Resampling.NEAREST))


def shrunk(size: Sequence[int], longest: Any) -> list[int]:
    return [max(1, round(side * min(1, longest / max(size)))) for side in size]


def label_rows(model: TrainedModel, files: list[Path], problems: list[str], probabilities: bool) -> Iterator[list[Any]]:
    names = model.spec["classes"]
    yield ["path", "prediction", "confidence", *(f"p_{name}" for name in names if probabilities)]
    for file, _, logits in on_images(model, files, problems):
        chances = logits.softmax(0)
        numbers = [chances.max(), *(chances.tolist() if probabilities else [])]
        yield [file, names[int(logits.argmax())], *(f"{each:.6f}" for each in numbers)]


def table_rows(model: TrainedModel, args: Namespace) -> Iterator[list[Any]]:
    target = model.spec["target"]
    chunks = read_rows(model.card, args.input, args.decimal, args.missing, args.encoding, args.accept)
    for index, (header, columns, features) in enumerate(chunks):
        if index == 0:
            yield [*(f"input_{name}" if name == "prediction" else name for name in header), "prediction"]
        batches = torch.from_numpy(features).to(model.device).split(1024)
        scaled = torch.cat([model.network(rows).squeeze(1) for rows in batches])
        yield from map(list, zip(*columns, (scaled.double() * target["std"] + target["mean"]).tolist()))


def write_masks(
    model: TrainedModel,
    outputs: dict[Path, Path],
    problems: list[str],
    overlays: dict[Path, Path] | None = None,
    longest_side: int | None = None,
) -> None:
    ids = np.array(model.spec["mask_ids"], np.uint8 if max(model.spec["mask_ids"]) < 256 else np.uint16)
    palette = tools.mask_palette(ids.tolist()) if ids.max() < 128 else None  # or the mask would look black
    for file, labels in class_maps(model, list(outputs), longest_side, problems):
        mask = Image.fromarray(ids[labels])
        if palette:
            mask.putpalette(palette)
        write_png(outputs[file], mask)
        if overlays:
            write_png(overlays[file], draw_overlay(model, file, labels))


def draw_overlay(model: TrainedModel, file: Path, labels: np.ndarray) -> Image.Image:
    width, height = shrunk(labels.shape[::-1], 1600)
    image = image_reader(model.card, [width, height])(file)[0] / 255
    labels = np.asarray(Image.fromarray(labels.astype(np.uint16)).resize((width, height), Image.Resampling.NEAREST))
    return Image.open(io.BytesIO(tools.draw_overlay(image, labels, model.spec["classes"])))


def write_png(path: Path, picture: Image.Image) -> None:
    signature = PngImagePlugin.PngInfo()
    signature.add_text("Software", "ddp-recipes")
    picture.save(png := io.BytesIO(), "PNG", pnginfo=signature)
    tools.write_output(path, png.getvalue())


def refuse_scenes(files: list[Path], tile_side: int) -> None:
    for file in files:
        with contextlib.suppress(ValueError):  # it is named among the problems
            side = max(own_size(file))
            if side > 2 * tile_side:
                raise UserError(
                    f"{file} is {side} pixels long, and the run has trained only on squares of {tile_side}. If it is "
                    f"a scene of such tiles, pass --longest-side {side}. To shrink it, pass --longest-side {tile_side}."
                )


def mask_paths(files: list[Path], root: Path, output: Path) -> dict[Path, Path]:
    sources: dict[Path, Path] = {}
    for file in files:
        path = output / file.relative_to(root if root.is_dir() else root.parent).with_suffix(".png")
        if sources.setdefault(path, file) != file:
            raise UserError(f"{sources[path]} and {file} would both give {path}. Rename one.")
    return {file: path for path, file in sources.items()}


@torch.no_grad()
@tools.full_float32()  # as in the run's own evaluation
def main(args: Namespace) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0":
        return  # under a launcher, one process does it all
    model = TrainedModel(args.run_dir, Path(__file__).parent, args.best, args.allow_changed_model, DEVICE)
    print(model.which_weights)
    is_table = model.task == "regression"
    files = image_files(args.input)
    if not (args.input.is_file() if is_table else files):
        raise UserError(f"found no {'table file' if is_table else 'images'} at {args.input}.")
    if args.probabilities and model.task != "classification":
        raise UserError("--probabilities is for classification runs.")
    problems: list[str] = []
    if model.task == "segmentation":
        outputs = mask_paths(files, args.input, args.output)
        overlays = mask_paths(files, args.input, args.overlays) if args.overlays else {}
        if args.output.resolve() == args.input.resolve() or not set(outputs.values()).isdisjoint(overlays.values()):
            raise UserError("the output would overwrite the input, or the overlays the masks. Choose another --output.")
        tile_side = model.card.get("tile_side")
        if tile_side and not args.longest_side:
            refuse_scenes(files, tile_side)
        tools.refuse_foreign([*outputs.values(), *overlays.values()], args.overwrite, inputs=files)
        write_masks(model, outputs, problems, overlays, args.longest_side)
    elif args.overlays or args.longest_side:
        raise UserError("--overlays and --longest-side are for segmentation runs.")
    else:
        run_files = [path for path in args.run_dir.iterdir() if path.suffix != ".csv"]
        tools.refuse_foreign([args.output], args.overwrite, inputs=[*files, args.input, *run_files])
        rows = table_rows(model, args) if is_table else label_rows(model, files, problems, args.probabilities)
        tools.write_csv(args.output, rows)
    refuse_if_any(problems, f"{args.output} has every prediction but for these images:")
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main(parse_args(sys.argv[1:]))
