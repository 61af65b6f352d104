"""`common.data.segmentation`."""

from argparse import Namespace

from common.data import hub
from common.data._masks import reader
from common.data._masks.reader import FEWEST_PIXELS, Listing, ReadIds, Sample  # noqa: F401
from common.data._options import ReadOptions
from common.data.cache import Writer


def decode(writer: Writer, source: hub.Source, args: Namespace) -> None:
    reader.decode(writer, source, ReadOptions.of(args))
