"""`common.data.classification`."""

from argparse import Namespace

from common.data import hub
from common.data._images import reader
from common.data._images.reader import MOST_CLASSES, MUCH_CUT  # noqa: F401
from common.data._options import ReadOptions
from common.data.cache import Writer


def decode(writer: Writer, source: hub.Source, args: Namespace, channels: int) -> None:
    reader.decode(writer, source, ReadOptions.of(args), channels)
