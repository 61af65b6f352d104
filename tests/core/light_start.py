"""A run on several processes imports no reader's library."""

import sys

from helpers import train


def main(root):
    assert train("template", root / "run", "--epochs 1")["world_size"] == 2
    (root / "imported.txt").write_text(" ".join(sorted(sys.modules.keys() & {"datasets", "pandas", "timm"})))
