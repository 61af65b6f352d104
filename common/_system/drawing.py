"""The style of every picture that we draw."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.figure import Figure

STYLE: Any = {
    "text.parse_math": False,  # class names are text, dollar signs and all
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "font.size": 11,
}


def as_png(draw: Callable[[Figure], None], width: float, height: float) -> bytes:
    """The size is in hundreds of pixels."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(figure := Figure(figsize=(width, height), layout="constrained"))
        figure.savefig(picture := io.BytesIO(), format="png", dpi=100)
    return picture.getvalue()
