"""Check that the guarantees hold for a script. Give it the flags of a short run of two epochs or more.

python scripts/verify.py scripts/template.py --epochs 2

It runs the script several times, on the CPU and in temporary folders, and compares what the run logs and saves: on two
and three processes against one that takes each batch whole, killed and unbroken, and once more when finished.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path


def parse_args(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    patience = "seconds without a step or a line of output, after which a trial counts as hung (default: 90)"
    parser.add_argument("--patience", type=float, default=90, metavar="SECONDS", help=patience)
    parser.add_argument("script", type=Path)
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the script's own")
    return parser.parse_args(argv)


if __name__ == "__main__":
    parse_args(sys.argv[1:])  # answers --help and typos before the slow imports
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")

from common.verify import verify


def main(args: argparse.Namespace) -> None:
    if not verify(args.script, args.flags, args.patience):
        sys.exit(1)


if __name__ == "__main__":
    main(parse_args(sys.argv[1:]))
