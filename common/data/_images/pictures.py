"""One image file to pixels, the same way in training and in prediction."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

File = Path | str | bytes

MOST_PIXELS = 250_000_000  # above the largest phone and medium-format sensors
ORIENTATION = 0x0112
Image.MAX_IMAGE_PIXELS = None  # `opened` applies our limit, with a message of ours


@contextlib.contextmanager
def opened(file: File) -> Iterator[Image.Image]:
    """Whatever is wrong with the file, now or while it is decoded, comes out as a ValueError."""
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image,
        ):
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(f"{image.width}×{image.height} is above the limit of {MOST_PIXELS:,} pixels")
            yield image
    except Image.UnidentifiedImageError:
        raise ValueError("not an image that Pillow can read; save it as PNG or JPEG") from None
    except Exception as error:
        raise ValueError("the image is missing" if file is None else str(error)) from None


def orientation(image: Image.Image) -> int:
    return image.getexif().get(ORIENTATION, 1)


def read_image(file: File, size: list[int], channels: int, crop: bool) -> tuple[np.ndarray, tuple[int, int], int]:
    """Upright uint8 pixels (H, W, C) at `size`, with the upright picture's own size and its EXIF orientation.

    With `crop`, the centre is cut to the right shape; without, the whole picture is stretched to it.
    """
    width, height = size
    with opened(file) as image:
        full_size, turn = upright_size(image), orientation(image)
        image.draft(None, (4 * max(size), 4 * max(size)))  # large JPEGs decode at a fraction of their size
        picture = _eight_bit(ImageOps.exif_transpose(image)).convert("RGB" if channels == 3 else "L")
        picture = ImageOps.fit(picture, (width, height)) if crop else picture.resize((width, height))
    return np.asarray(picture).reshape(height, width, channels), full_size, turn


def upright_size(image: Image.Image) -> tuple[int, int]:
    # Pillow turns a TIFF's size itself, on opening.
    sideways = orientation(image) in (5, 6, 7, 8) and image.format != "TIFF"
    return (image.height, image.width) if sideways else image.size


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to white
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode != "F" or values.max() > 255 else 1 if values.max() <= 1 else 255
        return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
