import io

import datasets
import numpy as np
import pytest
from helpers import parse, refusal
from made_data import mask_folders, noise, save, stripes
from PIL import Image

from common.data import load_segmentation
from common.data.images.pictures import ORIENTATION
from common.data.masks import ids as masks

COLOURS = np.array([[0, 0, 0], [128, 64, 128], [200, 0, 0]], np.uint8)


def load(root, flags=""):
    return load_segmentation(parse("segmentation", "--data", root, flags))


def first_mask(data):
    return data.train.arrays["targets"][0]


def with_palette(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(np.asarray(palette, np.uint8).tobytes())
    return image


IDS = stripes(0, 2, 7, 255)
WAYS_TO_SAVE = {
    "grey.png": Image.fromarray(IDS),
    "grey.bmp": Image.fromarray(IDS),
    "renumbered.gif": Image.fromarray(IDS),
    "rgb.png": Image.fromarray(IDS).convert("RGB"),
    "rgba.png": Image.fromarray(IDS).convert("RGBA"),
    "alpha.png": Image.fromarray(IDS).convert("LA"),
    "rgb.webp": Image.fromarray(IDS).convert("RGB"),
    "deep.png": Image.fromarray(IDS.astype(np.uint16)),
    "wide.tif": Image.fromarray(IDS.astype(np.int32)),
    "float.tif": Image.fromarray(IDS.astype(np.float32)),
    "palette.png": with_palette(IDS, noise(0, 256, 1)),
    "grey-display.png": with_palette(IDS, np.repeat(np.arange(256) * 30 % 256, 3)),
    "optimised.png": with_palette(stripes(2, 0, 1, 3), np.repeat([2, 7, 0, 255], 3)),
}


@pytest.mark.parametrize("name", WAYS_TO_SAVE)
def test_every_lossless_way_to_save_ids_gives_those_ids(tmp_path, name):
    path = save(tmp_path / name, WAYS_TO_SAVE[name], lossless=True)
    np.testing.assert_array_equal(masks.read_ids(path, [], {})[0], IDS)


@pytest.mark.parametrize(
    ("mask", "flags", "ids", "labels"),
    [
        (stripes(0, 255), "", [0, 255], [0, 1]),
        (stripes(0, 255) > 0, "", [0, 1], [0, 1]),
        (stripes(0, 1, 255), "--ignore-index 255", [0, 1], [0, 1, -1]),
        (stripes(0, 7), "--image-size 7x5", [0, 7], [0, 1]),
        (stripes(0, 7), "--image-size 37", [0, 7], [0, 1]),
        (stripes(0, 1, 2), "--ignore-index 0", [1, 2], [-1, 0, 1]),
        (stripes(0, 3).astype(np.uint16) * 100, "", [0, 300], [0, 1]),
    ],
)
def test_which_ids_are_classes(tmp_path, mask, flags, ids, labels):
    data = load(mask_folders(tmp_path, [mask] * 2), flags)
    assert data.spec["mask_ids"] == ids and list(dict.fromkeys(first_mask(data)[0].tolist())) == labels


def test_masks_that_disagree_on_the_foreground_are_refused(tmp_path):
    assert "0/1 and others 0/255" in refusal(load, mask_folders(tmp_path, [stripes(0, 1), stripes(0, 255)]))


def test_an_id_beyond_the_classes_suggests_ignore_index(tmp_path):
    root = mask_folders(tmp_path, [stripes(0, 1), stripes(0, 1, 11)])
    (root / "classes.txt").write_text("sky\r\ntraffic sign \r\n\r\n", encoding="utf-16")
    assert "masks/1.png" in (message := refusal(load, root)) and "--ignore-index 11" in message
    assert load(root, "--ignore-index 11").spec["classes"] == ["sky", "traffic sign"]


@pytest.mark.parametrize(
    "table", ["void 0 0 0\nroad,128,64,128\nred car #c80000", "0 0 0\tvoid\n128 64 128 road\n200 0 0 red car"]
)
def test_colour_masks_go_by_the_colour_table(tmp_path, table):
    root = mask_folders(tmp_path, [COLOURS[stripes(2, 1, 0)], with_palette(stripes(0, 1, 2), COLOURS[::-1])])
    assert "needs a colour table" in refusal(load, root)
    (root / "classes.txt").write_text(table)
    data = load(root)
    assert (
        data.spec["classes"] == ["void", "road", "red car"] and (data.train.arrays["targets"] == stripes(2, 1, 0)).all()
    )
    save(root / "masks/1.png", COLOURS[stripes(1, 2)] + 1)
    assert "masks/1.png: the colour (201, 1, 1)" in refusal(load, root)


def test_one_message_names_every_unpaired_or_misfitting_file(tmp_path):
    root = mask_folders(tmp_path, [stripes(0, 1)] * 5)
    (root / "masks/0.png").unlink()
    (root / "images/1.png").unlink()
    save(root / "masks/2.png", stripes(0, 1, width=9))
    save(root / "masks/3.png", stripes(0, 1), format="JPEG")
    message = refusal(load, root)
    for part in (
        "images/0.png: it has no mask",
        "masks/1.png: it has no image",
        "masks/2.png: it is 9×12",
        "3.png: a mask saved as JPEG",
    ):
        assert part in message


@pytest.mark.parametrize("mask_is", ["upright", "as stored", "tagged too"])
def test_a_rotated_photo_keeps_its_mask(tmp_path, mask_is):
    root, exif = mask_folders(tmp_path, [stripes(0, 1, 2)] * 2), Image.Exif()
    exif[ORIENTATION] = 6
    save(root / "images/0.png", np.rot90(noise(0)), exif=exif)
    if mask_is != "upright":
        save(root / "masks/0.png", np.rot90(stripes(0, 1, 2)), **({"exif": exif} if mask_is == "tagged too" else {}))
    data = load(root)
    assert (data.train.arrays["inputs"][0] == noise(0)).all() and (first_mask(data) == stripes(0, 1, 2)).all()


def test_parquet_gives_what_folders_give(tmp_path):
    root = mask_folders(tmp_path / "folders", [with_palette(stripes(0, 1, 2), COLOURS)] * 3)
    columns = {
        column: [{"bytes": path.read_bytes(), "path": None} for path in sorted((root / folder).iterdir())]
        for column, folder in [("annotation", "masks"), ("image", "images")]
    }
    table = datasets.Dataset.from_dict(columns, datasets.Features(dict.fromkeys(columns, datasets.Image())))
    table.to_parquet(file := io.BytesIO())
    (tmp_path / "set.parquet").write_bytes(file.getvalue())
    assert load(tmp_path / "set.parquet").digest == load(root).digest
