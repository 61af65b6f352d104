"""One image file to pixels, the same way in training and in prediction."""

import contextlib
import io
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence, TiffImagePlugin

File = Path | str | bytes

MOST_PIXELS = 250_000_000  # above the largest phone and medium-format sensors
ORIENTATION = 0x0112
OWN_DATASET = "Save each as an image of its own, or read them with a Dataset of yours: see scripts/template.py"


class NeedsRange(ValueError):
    """The image has more than 8 bits, and nothing says which values are black and white."""


@contextlib.contextmanager
def opened(file: File) -> Iterator[Image.Image]:
    """Whatever is wrong with the file, now or while it is decoded, comes out as a ValueError."""
    pillows_limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = None  # ours applies here, and Pillow's to the rest of the user's process
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(source_of(file)) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(f"{image.width}×{image.height} is above the limit of {MOST_PIXELS:,} pixels")
            yield image
    except Image.UnidentifiedImageError:
        if (bands := tiff_bands(file)) > 1:
            raise ValueError(f"it has {bands} bands, in a form that Pillow cannot read. {OWN_DATASET}") from None
        raise ValueError("not an image that Pillow can read; save it as PNG or JPEG") from None
    except NeedsRange:
        raise
    except Exception as error:
        raise ValueError("the image is missing" if file is None else str(error)) from None
    finally:
        Image.MAX_IMAGE_PIXELS = pillows_limit


def orientation(image: Image.Image) -> int:
    return image.getexif().get(ORIENTATION, 1)


def read_image(
    file: File, size: list[int], channels: int, crop: bool, pixel_range: list[float] | None = None, strict: bool = False
) -> tuple[np.ndarray, tuple[int, int], int]:
    """Upright uint8 pixels (H, W, C) at `size`, with the upright picture's own size and its EXIF orientation.

    With `crop`, the centre is cut to the right shape; without, the whole picture is stretched to it. `pixel_range`
    gives black and white for images of more than 8 bits. Only without `strict` is it guessed, and are pages dropped.
    """
    width, height = size
    with opened(file) as image:
        if strict:
            require_whole(image)
        deep = strict and is_deep(image)  # asked first: looking for a PNG's orientation decodes it
        full_size = upright_size(image)
        turn = orientation(image)
        if deep:
            if pixel_range is None:
                raise NeedsRange("it has more than 8 bits, and the training images had not. Convert it as they were")
            picture = scaled_picture(deep_values(image, file), *pixel_range)
        else:
            image.draft(None, (4 * max(size), 4 * max(size)))  # large JPEGs decode at a fraction of their size
            picture = ImageOps.exif_transpose(image)
        picture = eight_bit(picture).convert("RGB" if channels == 3 else "L")
        picture = ImageOps.fit(picture, (width, height)) if crop else picture.resize((width, height))
    return np.asarray(picture).reshape(height, width, channels), full_size, turn


def upright_size(image: Image.Image) -> tuple[int, int]:
    # Pillow turns a TIFF's size itself, on opening.
    sideways = orientation(image) in (5, 6, 7, 8) and image.format != "TIFF"
    return (image.height, image.width) if sideways else image.size


def extremes_of(file: File) -> list[float] | None:
    """Of an image of more than 8 bits: its least value, its 0.1st and 99.9th percentiles, and its greatest."""
    with opened(file) as image:
        if not is_deep(image):
            return None
        values = np.atleast_3d(deep_values(image, file))[..., :3]
        values = np.sort(values[np.isfinite(values)])
    outliers = len(values) // 1000
    return values[[0, outliers, -1 - outliers, -1]].tolist() if len(values) else None


def common_range(extremes: Iterable[list[float] | None]) -> list[float] | None:
    """From the least value to the greatest, unless a few hot pixels would leave the rest in the dark."""
    if not len(table := np.array([each for each in extremes if each])):
        return None
    least, low = table[:, :2].min(0).tolist()
    high, greatest = table[:, 2:].max(0).tolist()
    return [low, high] if 0 < 4 * (high - low) < greatest - least else [least, greatest]


def require_whole(image: Image.Image) -> None:
    bands = getattr(image, "tag_v2", {}).get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    if bands > len(image.mode.removesuffix("X") if image.mode == "RGBX" else image.getbands()):
        raise ValueError(f"it has {bands} bands, and only {len(image.getbands())} would be read. {OWN_DATASET}")
    if getattr(image, "is_animated", False) and image.format != "MPO":  # that is a photo with its preview
        size = image.size
        pages = sum(page.size == size for page in ImageSequence.Iterator(image))  # a smaller one is a preview
        image.seek(0)
        if pages > 1:
            raise ValueError(f"it has {pages} pages, and only the first would be read. {OWN_DATASET}")


def source_of(file: File) -> io.BytesIO | Path | str:
    return io.BytesIO(file) if isinstance(file, bytes) else file


def tiff_bands(file: File) -> int:
    with contextlib.suppress(Exception), io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as stream:
        tags = TiffImagePlugin.ImageFileDirectory_v2(stream.read(8))
        stream.seek(tags.next)
        tags.load(stream)
        return tags[TiffImagePlugin.SAMPLESPERPIXEL]
    return 0


def raw_mode(tile: tuple) -> str:
    return str(tile[3][0] if isinstance(tile[3], tuple) and tile[3] else tile[3])


def is_deep(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", [])
    colour = image.mode in ("RGB", "RGBA") and any(raw_mode(tile).endswith((";16B", ";16L", ";16N")) for tile in tiles)
    return colour or image.mode.startswith(("I", "F"))


def deep_values(image: Image.Image, file: File) -> np.ndarray:
    values = np.asarray(ImageOps.exif_transpose(image), dtype=np.float32)
    if values.ndim == 2:
        return values
    # Of 16-bit colour, Pillow keeps the high bytes. Told that the byte order is the other, it gives the low ones.
    with Image.open(source_of(file)) as again:
        for index, tile in enumerate(again.tile):
            raw = raw_mode(tile)
            other = raw[:-1] + ("B" if raw[-1] == "L" or (raw[-1], sys.byteorder) == ("N", "little") else "L")
            again.tile[index] = tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
        return 256 * values + np.asarray(ImageOps.exif_transpose(again))


def scaled_picture(values: np.ndarray, black: float, white: float) -> Image.Image:
    scaled = np.nan_to_num((values - black) * (255 / (white - black or 1)))
    if values.ndim == 3:
        scaled[..., 3:] = values[..., 3:] / 257  # alpha keeps its own range
    return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))


def eight_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to white
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        if image.mode != "F" or values.max() > 255:
            return scaled_picture(values, 0, 65535)
        return scaled_picture(values, 0, 1 if values.max() <= 1 else 255)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
