"""Use a run on new input: one image, a folder of images, or a table.

python scripts/predict.py runs/pets photos/ --output labels.csv
python scripts/predict.py runs/streets frames/ --output masks/ --overlays overlays/
python scripts/predict.py runs/prices houses.csv --output priced.csv
"""

import argparse
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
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
    parser.add_argument("--overlays", type=Path, metavar="DIR", help="also draw each mask in colour over its image")
    parser.add_argument("--longest-side", type=options.COUNT, metavar="N", help="segment at up to this size, in tiles")
    parser.add_argument("--allow-changed-model", action="store_true", help="go on although the layers were edited")
    parser.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="a table's decimal mark, if in doubt")
    parser.add_argument("--missing", nargs="+", default=[], metavar="VALUE", help="more values that stand for a gap")
    parser.add_argument("--encoding", type=options.encoding, metavar="NAME", help="if not UTF or Windows-1252")
    return parser.parse_args(argv)


if __name__ == "__main__":
    parse_args(sys.argv[1:])  # answers --help and typos before the slow imports

import csv
import importlib
import io
import os
import re

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

from common import tools
from common.augment import preprocess
from common.data import image_files, image_reader, own_size, read_images, read_rows
from common.errors import UserError, refuse_if_any
from common.metrics import class_map

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
SIGNED_NUMBER = re.compile(r"[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


class TrainedModel:
    """A run's weights, in the model that the script of that name beside this one builds."""

    def __init__(
        self, run_dir: Path, best: bool, allow_changed_model: bool = False, device: torch.device = DEVICE
    ) -> None:
        self.card = tools.read_card(run_dir)
        self.device = device
        if not self.card["task"]:
            raise UserError(f"this run has data of its own, so load {run_dir / 'model.safetensors'} in your code.")
        self.task = self.card["task"]
        self.spec = self.card.get("spec", {})
        name = self.card["options"].get("script")
        if name not in [file.stem for file in Path(__file__).parent.glob("*.py")]:
            raise UserError(f"{run_dir} was trained by {name}.py, which must lie beside predict.py.")
        self.script = importlib.import_module(f"{__package__}.{name}" if __package__ else name)
        try:
            self.args = Namespace(**vars(self.script.parse_args([])) | self.card["options"])
            self.network = self.script.build_model(self.args, self.spec).to(device).eval()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{run_dir / 'model.json'} is damaged: {name}.py builds no model from it ({error!r})."
            ) from None
        tools.check_model(self.card, self.network, Path(str(self.script.__file__)), run_dir, allow_changed_model)
        weights, self.which_weights = tools.read_weights(run_dir, best)
        try:
            self.network.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(f"the weights in {run_dir} are another model's: {str(error)[:400]}") from None

    def reader(self, size: list[int]) -> Any:
        return image_reader(self.card, size)

    def logits(self, pixels: Tensor) -> Tensor:
        return self.network(preprocess(pixels.to(self.device), self.args))

    def on_images(self, files: list[Path], problems: list[str]) -> Iterator[tuple[Path, tuple[int, int], Tensor]]:
        """Yields each readable file with its own size and its logits."""
        for paths, pixels, sizes in read_images(self.card, files, problems):
            yield from zip(paths, sizes, self.logits(torch.from_numpy(pixels)))

    def class_maps(self, files: list[Path], longest: int | None, problems: list[str]) -> Iterator[tuple[Path, Any]]:
        """At each image's own size. With `longest`, the image is shrunk only that far, and taken in tiles."""
        if not longest:
            for file, (width, height), logits in self.on_images(files, problems):
                yield file, class_map(logits, height, width).cpu().numpy()
            return
        for file in files:
            try:
                own = own_size(file)
                pixels = self.reader(shrunk(own, longest))(file)[0]
            except ValueError as error:
                problems.append(f"{file}: {error}")
                continue
            labels = tools.class_map_in_tiles(self.logits, torch.tensor(pixels), self.spec["image_size"])
            yield file, np.asarray(Image.fromarray(labels).resize(own, Image.Resampling.NEAREST))


def shrunk(size: Sequence[int], longest: Any) -> list[int]:
    return [max(1, round(side * min(1, longest / max(size)))) for side in size]


def label_rows(model: TrainedModel, files: list[Path], problems: list[str]) -> Iterator[list[Any]]:
    yield ["path", "prediction", "confidence"]
    for file, _, logits in model.on_images(files, problems):
        yield [file, model.spec["classes"][int(logits.argmax())], f"{logits.softmax(0).max():.6f}"]


def table_rows(
    model: TrainedModel, path: Path, decimal: str | None, missing: Sequence[str] = (), encoding: str | None = None
) -> Iterator[list[Any]]:
    target = model.spec["target"]
    for index, (header, columns, features) in enumerate(read_rows(model.card, path, decimal, missing, encoding)):
        if index == 0:
            yield [*(f"input_{name}" if name == "prediction" else name for name in header), "prediction"]
        batches = torch.from_numpy(features).to(model.device).split(1024)
        scaled = torch.cat([model.network(rows).squeeze(1) for rows in batches])
        yield from map(list, zip(*columns, (scaled.double() * target["std"] + target["mean"]).tolist()))


def as_text(cell: Any) -> str:
    """A leading apostrophe keeps a spreadsheet from running a cell as a formula."""
    text = str(cell)
    return f"'{text}" if FORMULA.match(text) and not SIGNED_NUMBER.fullmatch(text) else text


def write_csv(path: Path, rows: Iterable[list[Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        tools.writing(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows(map(as_text, row) for row in rows)


def write_masks(
    model: TrainedModel,
    outputs: dict[Path, Path],
    problems: list[str],
    overlays: dict[Path, Path] | None = None,
    longest_side: int | None = None,
) -> None:
    ids = np.array(model.spec["mask_ids"], np.uint8 if max(model.spec["mask_ids"]) < 256 else np.uint16)
    paths = [*outputs.values(), *(overlays or {}).values()]
    foreign = [str(path) for path in paths if path.exists() and b"ddp-recipes" not in path.read_bytes()]
    refuse_if_any(foreign, "these are not earlier predictions, and may be your labels. Choose another --output:")
    for file, labels in model.class_maps(list(outputs), longest_side, problems):
        write_png(outputs[file], Image.fromarray(ids[labels]))
        if overlays:
            write_png(overlays[file], draw_overlay(model, file, labels))


def draw_overlay(model: TrainedModel, file: Path, labels: np.ndarray) -> Image.Image:
    width, height = shrunk(labels.shape[::-1], 1600)
    image = model.reader([width, height])(file)[0] / 255
    labels = np.asarray(Image.fromarray(labels.astype(np.uint16)).resize((width, height), Image.Resampling.NEAREST))
    return Image.open(io.BytesIO(tools.draw_overlay(image, labels, model.spec["classes"])))


def write_png(path: Path, picture: Image.Image) -> None:
    signature = PngImagePlugin.PngInfo()
    signature.add_text("Software", "ddp-recipes")
    picture.save(png := io.BytesIO(), "PNG", pnginfo=signature)
    path.parent.mkdir(parents=True, exist_ok=True)
    tools.write_whole(path, png.getvalue())


def mask_paths(files: list[Path], root: Path, output: Path) -> dict[Path, Path]:
    sources: dict[Path, Path] = {}
    for file in files:
        path = output / file.relative_to(root if root.is_dir() else root.parent).with_suffix(".png")
        if sources.setdefault(path, file) != file:
            raise UserError(f"{sources[path]} and {file} would both give {path}. Rename one.")
    return {file: path for path, file in sources.items()}


def refuse_overwriting(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    taken = {file.resolve() for file in inputs}
    clashes = [str(path) for path in outputs if path.resolve() in taken]
    refuse_if_any(clashes, "the output would overwrite the input. Choose another --output:")


@torch.no_grad()
@tools.full_float32()  # as in the run's own evaluation
def main(args: Namespace) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0":
        return  # under a launcher, one process does it all
    model = TrainedModel(args.run_dir, args.best, args.allow_changed_model)
    print(model.which_weights)
    is_table = model.task == "regression"
    files = image_files(args.input)
    if not (args.input.is_file() if is_table else files):
        raise UserError(f"found no {'table file' if is_table else 'images'} at {args.input}.")
    problems: list[str] = []
    try:
        if model.task == "segmentation":
            outputs = mask_paths(files, args.input, args.output)
            overlays = mask_paths(files, args.input, args.overlays) if args.overlays else {}
            refuse_overwriting([*files, args.input], [args.output, *outputs.values()])
            refuse_overwriting([*files, args.input, *outputs.values()], overlays.values())
            write_masks(model, outputs, problems, overlays, args.longest_side)
        elif args.overlays or args.longest_side:
            raise UserError("--overlays and --longest-side are for segmentation runs.")
        else:
            run_files = [path for path in args.run_dir.iterdir() if path.suffix != ".csv"]
            refuse_overwriting([*files, args.input, *run_files], [args.output])
            rows = table_rows(model, args.input, args.decimal, args.missing, args.encoding)
            write_csv(args.output, rows if is_table else label_rows(model, files, problems))
    except OSError as error:
        raise UserError(f"cannot write {args.output}: {error.strerror}.") from None
    refuse_if_any(problems, f"{args.output} has every prediction but for these images:")
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main(parse_args(sys.argv[1:]))
