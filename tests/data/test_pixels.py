"""Pixels and mask values survive, or the run is refused."""

import csv
import struct
import zlib

import numpy as np
import pytest
from helpers import parse, predict, refusal, train
from made_data import mask_folders, noise, save, stripes
from PIL import Image

from common.data import load_images, load_segmentation


def photos(root, flags=""):
    return load_images(parse("cifar100", "--image-size 16x12 --data", root, flags), 3, 10)


def masks(root, flags=""):
    return load_segmentation(parse("segmentation", "--data", root, flags))


def grey(index):
    return noise(index)[..., 0] // (1 + index % 2)  # the second class is half as bright


def write(root, convert, name="{}.tif", **options):
    for index in range(8):
        save(root / str(index % 2) / name.format(index), convert(grey(index)), **options)
    return root


DEEP = {
    "12 bits": lambda pixels: pixels.astype(np.uint16) * 16,
    "dim": lambda pixels: pixels.astype(np.uint16) + 140,
    "signed": lambda pixels: pixels.astype(np.int32) * 3 - 900,
    "floats": lambda pixels: pixels.astype(np.float32) / 200,
}


@pytest.mark.parametrize("kind", DEEP)
def test_deep_images_share_one_range(tmp_path, kind):
    deep, plain = photos(write(tmp_path / "deep", DEEP[kind])), photos(write(tmp_path / "plain", np.uint8))
    assert (deep.train.arrays["inputs"] == plain.train.arrays["inputs"]).all()


def test_sixteen_bit_colour_keeps_its_low_bytes(tmp_path):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    for index in range(4):
        rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in noise(index))
        chunks = chunk(b"IHDR", struct.pack(">2I5B", 16, 12, 16, 2, 0, 0, 0)) + chunk(b"IDAT", zlib.compress(rows))
        (tmp_path / str(index)).mkdir()
        (tmp_path / str(index) / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks + chunk(b"IEND", b""))
    assert (photos(tmp_path).train.arrays["inputs"] == [noise(index) for index in range(4)]).all()


def test_prediction_keeps_the_range(tmp_path):
    answers = []
    for name, convert in ("deep", DEEP["dim"]), ("plain", np.uint8):
        train("fashion_mnist", run := tmp_path / f"{name}-run", "--epochs 1 --data", write(tmp_path / name, convert))
        predict(run, tmp_path / name / "1", output := tmp_path / f"{name}.csv")  # only the darker class
        answers.append([row[1:] for row in csv.reader(output.read_text().splitlines())])
    assert answers[0] == answers[1] and len(answers[0]) == 5


def test_pages_are_refused_but_a_preview_is_none(tmp_path):
    page, preview = Image.fromarray(grey(0)), Image.fromarray(grey(0)[:4, :4])
    message = refusal(photos, write(tmp_path / "pages", np.uint8, save_all=True, append_images=[page, page]))
    assert "3 pages" in message and "template.py" in message
    assert len(photos(write(tmp_path / "tiff", np.uint8, save_all=True, append_images=[preview])).train) == 6
    phone = write(tmp_path / "mpo", np.uint8, "{}.jpg", format="MPO", save_all=True, append_images=[page])
    assert len(photos(phone).train) == 6


def test_a_fourth_band_is_not_dropped(tmp_path):
    def four_bands(mode):
        return lambda pixels: Image.frombytes(mode, (16, 12), np.dstack([pixels] * 3 + [0 * pixels]).tobytes())

    assert "4 bands" in refusal(photos, write(tmp_path / "spare", four_bands("RGBX")))
    assert "flat colour" in refusal(photos, write(tmp_path / "alpha", four_bands("RGBA")))


def test_images_are_stretched_where_a_crop_would_cut_much(tmp_path):
    write(tmp_path, lambda pixels: np.hstack([np.full_like(pixels, 255), pixels, pixels]))
    assert photos(tmp_path, "--resize crop").train.arrays["inputs"][:, :, 2].min() < 255
    assert photos(tmp_path).train.arrays["inputs"][:, :, 2].min() == 255


@pytest.mark.parametrize("strays", [[254], [1], list(range(3, 250, 2))])
def test_strays_in_binary_masks_ask_for_a_threshold(tmp_path, strays):
    clean = [stripes(0, 255, height=20, width=40) for _ in range(5)]
    spoilt = [mask.copy() for mask in clean]
    for index, value in enumerate(strays):
        spoilt[0][index % 20, index // 20 + 25 * (value > 127)] = value
    assert "--mask-threshold 128" in refusal(masks, mask_folders(tmp_path / "spoilt", spoilt))
    mended = masks(tmp_path / "spoilt", "--mask-threshold 128")
    assert mended.digest == masks(mask_folders(tmp_path / "clean", clean)).digest


def test_what_255_means_among_greys_is_asked(tmp_path):
    message = refusal(masks, mask_folders(tmp_path, [stripes(0, 128, 255)] * 3))
    assert "--keep-255" in message and "--ignore-index 255" in message
    assert masks(tmp_path, "--keep-255").spec["mask_ids"] == [0, 128, 255]
    assert masks(tmp_path, "--ignore-index 255").spec["mask_ids"] == [0, 128]


def test_a_list_of_classes_may_count_from_one(tmp_path):
    (mask_folders(tmp_path, [stripes(0, 1, 2, 3)] * 3) / "classes.txt").write_text("wall\nball\nfloor\n")
    assert "--ignore-index 0" in refusal(masks, tmp_path)
    data = masks(tmp_path, "--ignore-index 0")
    assert dict(zip(data.spec["mask_ids"], data.spec["classes"])) == {1: "wall", 2: "ball", 3: "floor"}
    assert data.train.arrays["targets"][0, 0, ::4].tolist() == [-1, 0, 1, 2]


def test_ids_in_the_alpha_channel(tmp_path):
    data = masks(mask_folders(tmp_path, [np.dstack([stripes(0)] * 3 + [stripes(0, 255)])] * 3))
    assert (data.train.arrays["targets"][0] == stripes(0, 1)).all()
