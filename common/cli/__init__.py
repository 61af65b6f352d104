"""List the installed scripts and launch configs, copy them out to edit, or compare runs."""

import argparse
from importlib.resources import files
from pathlib import Path

from common.cli.compare import compare
from common.errors import refuse_if_any


def main() -> None:
    parser = argparse.ArgumentParser(prog="ddp-recipes", description=__doc__, allow_abbrev=False)
    parser.add_argument("action", nargs="?", choices=["list", "copy", "compare"], default="list")
    parser.add_argument("folders", nargs="*", type=Path, help="where to copy to (default: here), or the runs")
    args = parser.parse_args()
    if args.action == "compare":
        return compare(args.folders) if args.folders else parser.error("name the runs' folders: compare runs/*")
    if len(args.folders) > 1:
        parser.error(f"{args.action} takes one folder")
    contents = {
        Path(package, file.name): file.read_bytes()
        for package in ("scripts", "accelerate_configs")
        for file in sorted(files(f"common.{package}").iterdir(), key=lambda file: file.name)
        if file.is_file() and not file.name.startswith(("_", "."))
    }
    if args.action == "list":
        print(*contents, "\nCopy them out with: ddp-recipes copy [FOLDER]", sep="\n")
        return
    copies = {Path(*args.folders, name): content for name, content in contents.items()}
    edited = [str(path) for path, content in copies.items() if path.is_file() and path.read_bytes() != content]
    refuse_if_any(edited, "nothing was copied, because these files would be overwritten. Choose another folder:")
    for path, content in copies.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        except OSError as error:
            parser.exit(1, f"cannot write {path}: {error.strerror}\n")
        print(path)
