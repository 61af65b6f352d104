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
import functools
import importlib
import io
import itertools
import re

import numpy as np
import safetensors
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

from common._system.files import write_whole
from common._tiles import class_map_in_tiles
from common.augment import preprocess
from common.data import folders, parallel
from common.data._images.pictures import opened, read_image, upright_size
from common.errors import UserError, refuse_if_any, warn
from common.metrics import class_map
from common.run import _stored as stored

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
SIGNED_NUMBER = re.compile(r"[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


class TrainedModel:
    """A run's weights, in the model that the script of that name beside this one builds."""

    def __init__(self, run_dir: Path, best: bool, allow_changed_model: bool = False) -> None:
        try:
            self.card = card = stored.read_card(run_dir)
            self.spec, name = card["spec"], card["options"]["script"]
            if name not in [file.stem for file in Path(__file__).parent.glob("*.py")]:
                raise ValueError(f"it was trained by {name}.py, which must lie beside predict.py")
            if not self.spec.keys() & {"image_size", "columns"}:
                raise UserError(f"{name}.py has data of its own, so load {run_dir / 'model.safetensors'} in your code.")
            self.script = importlib.import_module(f"{__package__}.{name}" if __package__ else name)
            self.args = Namespace(**vars(self.script.parse_args([])) | card["options"])
            self.network = self.script.build_model(self.args, self.spec).to(DEVICE).eval()
            stored.check_model(card, self.network, Path(str(self.script.__file__)), run_dir, allow_changed_model)
            self.network.load_state_dict(stored.read_weights(run_dir, best))
        except (OSError, ValueError, KeyError, RuntimeError, safetensors.SafetensorError) as error:
            raise UserError(f"cannot load a model from {run_dir}; is it a started or finished run? {error}") from None
        torch.backends.cudnn.allow_tf32 = False  # as in the run's own evaluation

    def reader(self, size: list[int]) -> Any:
        crop = "mask_ids" not in self.spec and self.spec.get("resize") != "stretch"
        depth = {"pixel_range": self.spec.get("pixel_range"), "strict": self.card.get("reading", 1) > 1}
        return functools.partial(read_image, size=size, channels=self.spec["channels"], crop=crop, **depth)

    def logits(self, pixels: Tensor) -> Tensor:
        return self.network(preprocess(pixels.to(DEVICE), self.args))

    def on_images(self, files: list[Path], problems: list[str]) -> Iterator[tuple[Path, tuple[int, int], Tensor]]:
        """Yields each readable file with its own size and its logits."""
        read = self.reader(size := self.spec["image_size"])
        decoded = parallel.map_samples(read, zip(files), len(files), "Predicting", parallel.chunk_for(size))
        while batch := list(itertools.islice(decoded, parallel.chunk_for(size))):
            problems += [f"{file}: {result}" for (file,), result in batch if isinstance(result, ValueError)]
            if good := [(file, *result[:2]) for (file,), result in batch if not isinstance(result, ValueError)]:
                paths, pixels, sizes = zip(*good)
                yield from zip(paths, sizes, self.logits(torch.from_numpy(np.stack(pixels))))

    def class_maps(self, files: list[Path], longest: int | None, problems: list[str]) -> Iterator[tuple[Path, Any]]:
        """At each image's own size. With `longest`, the image is shrunk only that far, and taken in tiles."""
        if not longest:
            for file, (width, height), logits in self.on_images(files, problems):
                yield file, class_map(logits, height, width).cpu().numpy()
        for file in files if longest else []:
            try:
                with opened(file) as image:
                    own = upright_size(image)
                pixels = self.reader(shrunk(own, longest))(file)[0]
            except ValueError as error:
                problems.append(f"{file}: {error}")
                continue
            labels = class_map_in_tiles(self.logits, torch.tensor(pixels), self.spec["image_size"])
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
    from common.data._tables import cells, columns, numbers  # pandas is slow to import

    used, target, missing = model.spec["columns"], model.spec["target"], [*missing, *getattr(model.args, "missing", [])]
    names = [column["name"] for column in used]
    numeric = [column["name"] for column in used if not column.keys() & {"categories", "date_format"}]
    index, problems = -1, list[str]()
    for index, chunk in enumerate(cells.read_chunks(path, names, encoding)):
        if index == 0:
            decimal = numbers.decimal_mark(chunk, str(path), decimal)
            yield [*(f"input_{name}" if name == "prediction" else name for name in chunk.columns), "prediction"]
        typing = columns.Typing(cells._Table.of(chunk, str(path)), str(decimal), missing, problems)
        typed = {column["name"]: typing.read(column) for column in used}
        refuse_if_any(problems, "fix these cells, or name them in --missing:")
        for note in columns.mostly_unseen(typed, used, str(path)) if index == 0 else []:
            warn(note)
        features = torch.from_numpy(columns.features(typed, used)).to(DEVICE)
        scaled = torch.cat([model.network(rows).squeeze(1) for rows in features.split(1024)])
        respelt = [
            numbers.plain_numbers(column, str(decimal)).fillna(column)
            if cells.key(name) in numeric or (decimal == "," and cells.key(name) not in names)
            else column
            for name, column in chunk.items()
        ]
        yield from map(list, zip(*respelt, (scaled.double() * target["std"] + target["mean"]).tolist()))
    if index < 0:
        raise UserError(f"{path} has a header and no rows.")


def as_text(cell: Any) -> str:
    """A leading apostrophe keeps a spreadsheet from running a cell as a formula."""
    text = str(cell)
    return f"'{text}" if FORMULA.match(text) and not SIGNED_NUMBER.fullmatch(text) else text


def write_csv(path: Path, rows: Iterable[list[Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{path.name}")
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            csv.writer(file).writerows(map(as_text, row) for row in rows)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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
    from common._panels import overlay_with_legend  # matplotlib is slow to import
    from common._system.drawing import as_png

    width, height = shrunk(labels.shape[::-1], 1600)
    image, zoom = model.reader([width, height])(file)[0] / 255, max(1, 900 / max(width, height)) / 100
    labels = np.asarray(Image.fromarray(labels.astype(np.uint16)).resize((width, height), Image.Resampling.NEAREST))
    draw = functools.partial(overlay_with_legend, image=image, labels=labels, names=model.spec["classes"])
    return Image.open(io.BytesIO(as_png(draw, width * zoom + 2, max(6, height * zoom))))


def write_png(path: Path, picture: Image.Image) -> None:
    signature = PngImagePlugin.PngInfo()
    signature.add_text("Software", "ddp-recipes")
    picture.save(png := io.BytesIO(), "PNG", pnginfo=signature)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, png.getvalue())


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
def main(args: Namespace) -> None:
    model = TrainedModel(args.run_dir, args.best, args.allow_changed_model)
    is_table = "columns" in model.spec
    files = [args.input] if args.input.is_file() else list(folders.walk(args.input, folders.IMAGE_SUFFIXES))
    if not (args.input.is_file() if is_table else files and args.input.exists()):
        raise UserError(f"found no {'table file' if is_table else 'images'} at {args.input}.")
    problems: list[str] = []
    try:
        if "mask_ids" in model.spec:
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
