"""Which files make up a table's splits."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from common.accelerator import say
from common.data import folders, hub
from common.data.cache import Writer
from common.data.read_options import ReadOptions
from common.data.tables import cells
from common.data.tables.cells import Table


def read_parts(source: hub.Source, options: ReadOptions, writer: Writer) -> Iterator[tuple[str, Table, str]]:
    """Each split's name, rows and decimal mark, training first. Files that are spelt alike come as one table."""
    tables = (
        hub_tables(source, options, writer) if isinstance(source, hub.HubDataset) else local(source, options, writer)
    )

    def spelling(part: tuple[str, Table]) -> tuple[str, list[str], str]:
        split, table = part
        return split, table.header, table.decimal_mark(options.decimal)

    for (split, _, decimal), alike in itertools.groupby(tables, spelling):
        yield split, Table.joined([table for _, table in alike]), decimal


def hub_tables(source: hub.HubDataset, options: ReadOptions, writer: Writer) -> Iterator[tuple[str, Table]]:
    with hub.open_splits(source, writer.folder, writer) as splits:
        for split, rows in sorted(splits.items(), key=lambda item: item[0] != "train"):
            if split == "train" or cells.key(options.target) in map(cells.key, rows.column_names):
                yield split, Table.of_arrow(rows.data.table, f"{source} ({split})", [options.target])
            else:
                writer.skip(split, f"the {split} split has no column {options.target}, so it is left out.")


def local(source: Path, options: ReadOptions, writer: Writer) -> Iterator[tuple[str, Table]]:
    everything = list(folders.walk(source))
    files = [file for file in everything if file.suffix.lower() in (".csv", ".tsv", ".parquet") or file == source]
    # Beside other tables, a workbook is more often their description.
    files = files or [file for file in everything if file.suffix.lower() == cells.WORKBOOK]
    writer.skipped += [str(file.relative_to(source)) for file in sorted(set(everything).difference(files))]
    for split, paths in hub.grouped(source, files, writer).items():
        named = [*options.drop, *options.categorical] if split == "train" and not options.model_spec else []
        say(f"Reading {writer.origins[split]} ({sum(path.stat().st_size for path in paths) / 1e6:,.1f} MB)")
        header = None
        for path in paths:
            try:
                table = cells.read_whole(path, [options.target, *named], options.encoding, header)
            except cells.NoColumn:
                if split == "train":
                    raise
                writer.skip(str(path.relative_to(source)), f"{path} has no column {options.target}, so it is left out.")
            else:
                header = table.found_header
                yield split, table
