"""Hub ids and Parquet files, through `datasets`."""

import contextlib
import glob
import queue
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from common.data import folders
from common.data.cache import Writer, cache_root, fingerprint
from common.errors import UserError

T = TypeVar("T")

HUB_PATIENCE_SECONDS = 10
REMEDY = "Give a local copy with --data PATH, or use generated data with --data synthetic."


class Unreachable(UserError):
    pass


def within_patience(request: Callable[[], T]) -> T:
    """The client's own timeouts cover neither name lookups nor its retries."""
    outcome: queue.Queue[Any] = queue.Queue()

    def attempt() -> None:
        try:
            outcome.put(request())
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=attempt, daemon=True).start()
    try:
        answer = outcome.get(timeout=HUB_PATIENCE_SECONDS)
    except queue.Empty:
        raise TimeoutError(f"no answer in {HUB_PATIENCE_SECONDS} s") from None
    if isinstance(answer, Exception):
        raise answer
    return answer


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def reason(error: BaseException) -> str:
    """The Hub answers 401 for a mistyped id, just as for a private one."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    if isinstance(error, GatedRepoError):
        return "it is gated: accept its terms on the Hub, and log in with `hf auth login`"
    if isinstance(error, RepositoryNotFoundError):
        return "the id is mistyped, or it is private: then log in with `hf auth login`"
    return first_line(error)


@dataclass
class HubDataset:
    name: str  # owner/name, or owner/name:configuration
    revision: str
    folder: str | None = None  # its files in Hugging Face's cache, where the Hub cannot be reached

    def __str__(self) -> str:
        return self.name

    @classmethod
    def newest(cls, name: str) -> "HubDataset":
        from huggingface_hub import dataset_info

        try:
            return cls(name, str(within_patience(lambda: dataset_info(name.partition(":")[0])).sha))
        except Exception as error:
            raise Unreachable(
                f"{name} is no local path, and the Hub did not give it ({reason(error)}).\n{REMEDY}"
            ) from None

    def note_download(self) -> None:
        """Hugging Face's cache does not tell whether it has all of a data set's files."""
        with contextlib.suppress(OSError):
            download_note(self.name).parent.mkdir(exist_ok=True)
            download_note(self.name).write_text(self.revision)

    @classmethod
    def downloaded(cls, name: str) -> "HubDataset | None":
        from huggingface_hub import constants

        with contextlib.suppress(OSError):
            revision = download_note(name).read_text()
            repository = f"datasets--{name.partition(':')[0].replace('/', '--')}"
            folder = Path(constants.HF_HUB_CACHE, repository, "snapshots", revision)
            if revision and folder.is_dir():
                return cls(name, revision, str(folder))
        return None


def download_note(name: str) -> Path:
    return cache_root() / "downloaded" / fingerprint([name])


Source = Path | HubDataset


def is_dataset(source: Source) -> bool:
    """Beside image files, Parquet files count only if they hold at least as many images."""
    if isinstance(source, HubDataset):
        return True
    files = list(folders.walk(source, {".parquet"}))
    images = sum(1 for _ in folders.walk(source, folders.IMAGE_SUFFIXES)) if files else 0
    return bool(files) and (not images or sum(map(_embedded_images, files)) >= images)


def _embedded_images(file: Path) -> int:
    import pyarrow.parquet

    with contextlib.suppress(OSError, ValueError):
        about = pyarrow.parquet.read_metadata(file)
        return about.num_rows * any("binary" in str(column.type) for column in about.schema.to_arrow_schema())
    return 0


@contextlib.contextmanager
def open_splits(source: Source, scratch: Path, writer: Writer | None = None) -> Iterator[dict[str, Any]]:
    """Memory-mapped `datasets.Dataset`s by split. Their Arrow copy lives in `scratch` and goes afterwards."""
    import datasets

    if not sys.stdout.isatty():
        datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as arrow_folder:
        try:
            if isinstance(source, HubDataset):
                name, _, configuration = source.name.partition(":")
                loaded = datasets.load_dataset(
                    source.folder or name, configuration or None, revision=source.revision, cache_dir=arrow_folder
                )
                source.note_download()
            else:
                groups = grouped(source, _readable_parquet_files(source), writer)
                files = {
                    split: [glob.escape(str(path.absolute())) for path in paths] for split, paths in groups.items()
                }
                # Dataset.from_parquet, unlike load_dataset, does not call the Hub to count a download.
                loaded = {
                    name: datasets.Dataset.from_parquet(paths, cache_dir=arrow_folder) for name, paths in files.items()
                }
        except Exception as error:
            if choices := re.search(r"available configs: (\[.*\])|Available: (\[.*\])", str(error)):
                listed = (choices[1] or choices[2])[:1000]
                raise UserError(
                    f"name one of {source}'s configurations, as --data OWNER/NAME:CONFIG: {listed}"
                ) from None
            raise UserError(f"cannot load {source}: {first_line(error.__cause__ or error)}\n{REMEDY}") from None
        named = folders.name_splits(loaded)
        if not named:
            raise UserError(f"{source} has no train split; it has: {', '.join(loaded)}.")
        if writer:
            for name in loaded.keys() - named.keys():
                writer.skip(name, f"the split {name} of {source} is left out.")
        yield {named[name]: rows for name, rows in loaded.items() if name in named}


def grouped(source: Path, files: list[Path], writer: Writer | None) -> dict[str, list[Path]]:
    """`files_by_split`, with a record of where each split came from and of what was left out."""
    groups = folders.files_by_split(source, files)
    if writer:
        writer.origins |= {
            split: f"{paths[0]} and {len(paths) - 1} more" if len(paths) > 1 else str(paths[0])
            for split, paths in groups.items()
        }
        for file in sorted(set(files).difference(*groups.values())):
            writer.skip(str(file.relative_to(source)), f"{file} is not named as a split, so it is left out.")
    return groups


def _readable_parquet_files(source: Path) -> list[Path]:
    import pyarrow.parquet

    files = list(folders.walk(source, {".parquet"}))
    for file in files:
        try:
            pyarrow.parquet.read_metadata(file)
        except (OSError, ValueError) as error:
            raise UserError(f"{file} is not a whole Parquet file: {first_line(error)}") from None
    return files


def is_image_column(feature: Any) -> bool:
    return type(feature).__name__ == "Image" or (isinstance(feature, dict) and "bytes" in feature)


def choose_column(rows: Any, named: str | None, candidates: list[str], usual: tuple[str, ...], flag: str) -> str:
    """The column that the flag names, else the only candidate, else the one with a usual name."""
    if named:
        found = [name for name in rows.column_names if name == named]
    else:
        found = candidates if len(candidates) == 1 else [c for name in usual for c in candidates if c.lower() == name]
    if not found:
        problem = f"there is no column {named}" if named else "cannot tell which column to use"
        raise UserError(f"{problem}: set {flag} to one of {', '.join(rows.column_names)}.")
    return found[0]


def image_column(rows: Any, named: str | None) -> str:
    candidates = [name for name, feature in rows.features.items() if is_image_column(feature)]
    return choose_column(rows, named, candidates, ("image", "img", "pixel_values"), "--image-column")


def cells(rows: Any, *columns: str) -> Iterator[tuple[Any, ...]]:
    """Row by row, with an image as its undecoded bytes or its path."""
    if missing := set(columns) - set(rows.column_names):
        raise UserError(f"a split lacks the column {', '.join(missing)}.")
    for batch in rows.select_columns(list(columns)).with_format("arrow").iter(64):
        for row in zip(*(batch[name].to_pylist() for name in columns)):
            yield tuple(cell["bytes"] or cell["path"] if isinstance(cell, dict) else cell for cell in row)
