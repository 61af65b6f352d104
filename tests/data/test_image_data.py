"""Class folders, Parquet, the Hub, torchvision's downloads, and the cache under them."""

import gzip
import http.server
import io
import json
import os
import pickle
import shutil
import socket
import struct
import sys
import threading
import unicodedata
import zlib
from unittest import mock

import datasets
import numpy as np
import pytest
import torch
from helpers import free_port, parse, refusal, run, without_recipes_share, words
from huggingface_hub.errors import RepositoryNotFoundError
from made_data import class_folders, noise, save, split_seed
from PIL import Image

from common.data import cache, hub, load_images
from common.data.images import pictures
from common.data.images import reader as classification


def load(source, flags="", channels=3):
    return load_images(without_recipes_share(parse("cifar100", "--data", source, flags)), channels, 10)


def everything(split):
    return split.__getitems__(list(range(len(split))))[:2]


def pixels(path):
    return pictures.read_image(path, [16, 12], 3, crop=True)[0]


def test_clutter_is_neither_class_nor_sample(tmp_path):
    clean, messy = class_folders(tmp_path / "clean"), class_folders(tmp_path / "messy")
    for name in (
        ".ipynb_checkpoints/a.png",
        "cat/.ipynb_checkpoints/a.png",
        "__MACOSX/cat/a.png",
        "cat/._0.png",
        "dog/@eaDir/a.png",
    ):
        save(messy / name, noise(0))
    (messy / "empty").mkdir()
    for name in (".DS_Store", "cat/Thumbs.db", "cat/notes.txt"):
        (messy / name).write_text("x")
    (messy / "dog/1.png").rename(messy / "dog/1 é.PNG")
    assert load(messy).digest == load(clean).digest and load(messy).spec["classes"] == ["cat", "dog"]


@pytest.mark.parametrize("folder", ["val", "valid", "Validation"])
def test_a_class_missing_from_a_split_shifts_no_ids(tmp_path, folder):
    class_folders(tmp_path / "train", ["ant", "bee", "écru moth"])
    class_folders(tmp_path / folder, [unicodedata.normalize("NFD", "écru moth")])
    data = load(tmp_path)
    assert data.spec["classes"] == ["ant", "bee", "écru moth"]
    assert data.evaluation[0].name == "validation" and everything(data.evaluation[0])[1].tolist() == [2, 2, 2]


def test_a_class_may_be_called_train(tmp_path):
    assert load(class_folders(tmp_path, ["bus", "train"])).spec["classes"] == ["bus", "train"]


def test_a_random_hold_out_is_random_splits_and_limits_keep_every_class(tmp_path):
    data = load(class_folders(tmp_path / "all", each=10), "--seed 5 --group-by none")
    expected = torch.utils.data.random_split(range(20), [16, 4], torch.Generator().manual_seed(42))
    assert [data.train.rows.tolist(), data.evaluation[0].rows.tolist()] == [part.indices for part in expected]
    assert data.held_out_names() == [
        f"{['cat', 'dog'][row // 10]}/{row % 10}.png" for row in sorted(expected[1].indices)
    ]
    for split in ("train", "test"):
        class_folders(tmp_path / "splits" / split, each=10)
    labels = everything(load(tmp_path / "splits", "--limit-train 7").train)[1]
    assert len(labels) == 7 and set(labels.tolist()) == {0, 1}


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", "png"),
        ("LA", "png"),
        ("P", "gif"),
        ("RGBA", "png"),
        ("CMYK", "tif"),
        ("I;16", "png"),
        ("I;16", "tif"),
        ("F", "tif"),
    ],
)
def test_every_pixel_format_gives_the_same_picture(tmp_path, mode, suffix):
    grey = noise(0)[..., 0]
    deep = {"I;16": grey.astype(np.uint16) * 257, "F": grey.astype(np.float32) / 255}
    path = save(tmp_path / f"a.{suffix}", deep[mode] if mode in deep else Image.fromarray(grey).convert(mode))
    np.testing.assert_array_equal(pixels(path), np.stack([grey] * 3, -1))


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    exif = Image.Exif()
    exif[pictures.ORIENTATION] = 6
    path = save(tmp_path / f"a.{suffix}", np.rot90(noise(0)), exif=exif, lossless=True)
    upright, size, _ = pictures.read_image(path, [16, 12], 3, crop=True)
    assert size == (16, 12) and (upright == noise(0)).all()


def test_one_message_lists_every_bad_file(tmp_path, monkeypatch):
    root = class_folders(tmp_path)
    cut = save(root / "cat/cut.jpg", noise(0, 30, 30))
    cut.write_bytes(cut.read_bytes()[:-200])
    (root / "dog/empty.png").touch()
    (root / "dog/link.png").symlink_to("nowhere")
    save(root / "dog/huge.png", noise(0, 40, 40))
    monkeypatch.setattr(pictures, "MOST_PIXELS", 1000)
    message = refusal(load, root)
    assert all(
        part in message for part in ("cat/cut.jpg", "truncated", "dog/empty.png", "dog/link.png", "huge.png: 40×40")
    )


def test_data_that_would_not_fit_on_disk_is_refused_before_decoding(tmp_path):
    assert "GB" in refusal(load, class_folders(tmp_path), "--image-size 10000000")


def test_the_cache_is_reused_only_while_whole_and_current(tmp_path, monkeypatch):
    monkeypatch.setenv("DDP_RECIPES_CACHE", str(tmp_path / "cache"))
    root, builds, decode = class_folders(tmp_path / "photos"), [], classification.decode
    monkeypatch.setattr(classification, "decode", lambda *arguments: builds.append(1) or decode(*arguments))
    first = load(root).digest
    assert load(root).digest == first and len(builds) == 1
    os.truncate(next(cache.cache_root().glob("*/version-*/train.inputs")), 10)
    (next(cache.cache_root().iterdir()) / f"partial-{socket.gethostname()}@{2**22 + 1}").mkdir()
    assert load(root).digest == first and len(builds) == 2
    save(root / "cat/0.png", noise(9))
    assert load(root).digest != first and len(list(cache.cache_root().glob("*/version-*"))) == 1


def png(array):
    Image.fromarray(array).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": None}


def write_parquet(path, labels, **label_features):
    columns = {"img": [png(noise(split_seed(path) + row, 32, 32)) for row in range(len(labels))]}
    columns |= dict.fromkeys(label_features, labels)
    path.parent.mkdir(parents=True, exist_ok=True)
    datasets.Dataset.from_dict(columns, datasets.Features(img=datasets.Image(), **label_features)).to_parquet(path)


def test_parquet_columns_are_detected_or_named(tmp_path):
    features = {
        "coarse_label": datasets.ClassLabel(names=["x", "y"]),
        "fine_label": datasets.ClassLabel(names=["b", "a"]),
    }
    for split, labels in ("train", [1, 0, 1]), ("valid", [1]), ("test", [-1]):
        write_parquet(tmp_path / "data" / f"{split}-00000-of-00001.parquet", labels, **features)
    data = load(tmp_path)
    images, labels = everything(data.train)
    assert (
        data.spec["classes"] == ["b", "a"]
        and labels.tolist() == [1, 0, 1]
        and (images[2].numpy() == noise(2, 32, 32)).all()
    )
    assert [split.name for split in data.evaluation] == ["validation"]
    assert load(tmp_path, "--label-column coarse_label").spec["classes"] == ["x", "y"]
    assert "fine_label" in refusal(load, tmp_path, "--label-column typo")
    os.truncate(tmp_path / "data/valid-00000-of-00001.parquet", 50)
    assert "valid-00000-of-00001.parquet" in refusal(load, tmp_path)


def test_parquet_text_labels_share_ids_across_splits(tmp_path):
    for split, labels in ("train", ["dog", "cat"]), ("test", ["dog"]):
        write_parquet(tmp_path / f"{split}.parquet", labels, breed=datasets.Value("string"))
    assert everything(load(tmp_path).evaluation[0])[1].tolist() == [1]


def test_minus_one_is_a_class_among_plain_numbers(tmp_path):
    write_parquet(tmp_path / "train.parquet", [1, -1, 1], sign=datasets.Value("int8"))
    assert load(tmp_path).spec["classes"] == ["-1", "1"]


def write_torchvision_downloads(root):
    (cifar := root / "cifar-100-python").mkdir(parents=True)
    (cifar / "meta").write_bytes(pickle.dumps({"fine_label_names": ["apple", "bear"]}, protocol=2))
    (raw := root / "FashionMNIST/raw").mkdir(parents=True)
    for split, prefix, seed in ("train", "train", 0), ("test", "t10k", 9):
        planes = np.stack([noise(seed + row, 32, 32).transpose(2, 0, 1).ravel() for row in range(3)])
        (cifar / split).write_bytes(pickle.dumps({"data": planes, "fine_labels": [1, 0, 1]}, protocol=2))
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 0x803, 3, 28, 28) + noise(seed, 28, 28).T.tobytes()
        )
        (raw / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(struct.pack(">2I3B", 0x801, 3, 9, 0, 3)))
    return root


def test_torchvision_downloads(tmp_path):
    root = write_torchvision_downloads(tmp_path)
    for source in (root, root / "cifar-100-python"):
        images, labels = everything(load(source).train)
        assert (images[1].numpy() == noise(1, 32, 32)).all() and labels.tolist() == [1, 0, 1]
    for source in (root, root / "FashionMNIST/raw"):
        data = load(source, "--image-size 28", channels=1)
        images, labels = everything(data.evaluation[0])
        assert (images[..., 0].numpy() == noise(9, 28, 28).T).all() and data.spec["classes"][labels[0]] == "Ankle boot"
    os.truncate(root / "FashionMNIST/raw/t10k-images-idx3-ubyte", 100)
    assert "t10k-images-idx3-ubyte" in refusal(load, root, "", 1)


def test_a_cifar_pickle_cannot_run_code(tmp_path):
    root = write_torchvision_downloads(tmp_path / "data")
    (root / "cifar-100-python/train").write_bytes(f"cos\nmkdir\n(S'{tmp_path}/ran'\ntR.".encode())
    assert "os.mkdir" in refusal(load, root) and not (tmp_path / "ran").exists()


def test_a_mistyped_path_is_not_taken_for_anything_else(tmp_path):
    assert "no such file or folder" in refusal(load, tmp_path / "typo")


class HubStandIn(http.server.BaseHTTPRequestHandler):
    """Enough of the Hub's HTTP interface for `datasets` to load one repository of Parquet files."""

    def do_GET(self):
        files, path, sha = self.server.files, self.path.split("?")[0].replace("%2F", "/"), "a" * 40
        listing = [{"type": "file", "path": name, "size": len(body), "oid": sha} for name, body in files.items()]
        if "/resolve/" in path:
            body = files.get(path.split("/")[-1])
        elif "/tree/" in path or "/paths-info/" in path:
            asked = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            listing = [entry for entry in listing if not asked or entry["path"] in asked]
            body = json.dumps(listing).encode() if path.endswith((sha, "main")) else None
        else:
            body = json.dumps(
                {"id": "lab/pets", "sha": sha, "siblings": [{"rfilename": name} for name in files]}
            ).encode()
        self.send_response(200 if body else 404)
        headers = {"Content-Length": len(body or b""), "X-Repo-Commit": sha, "ETag": f'"{zlib.crc32(body or b"")}"'}
        for name, value in (headers if body else headers | {"X-Error-Code": "EntryNotFound"}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body or b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


LOAD_FROM_HUB = """
import sys, datasets.config, huggingface_hub
from common.data import hub, load_images
from common.scripts.cifar100 import parse_args

datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # these two would leave the machine
datasets.config.USE_PARQUET_EXPORT = False
def load(name, *flags):
    data = load_images(parse_args(["--data", name, "--val-fraction", "0", *flags]), 3, 10)
    print("loaded", data.spec["classes"], len(data.train), len(data.evaluation[0]))
load("lab/pets")
api = huggingface_hub.HfApi(endpoint=sys.argv[1])
huggingface_hub.dataset_info = api.dataset_info
load("lab/pets")
load("lab/pets", "--image-size", "20")
load("lab/other")
"""


def test_a_hub_id_loads_then_works_offline_and_an_unknown_one_names_the_remedies(tmp_path):
    for split, labels in ("train", [0, 1, 1]), ("test", [1, 0]):
        write_parquet(tmp_path / f"repo/{split}.parquet", labels, label=datasets.ClassLabel(names=["cat", "dog"]))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubStandIn) as server:
        server.files = {path.name: path.read_bytes() for path in (tmp_path / "repo").iterdir()}
        shutil.rmtree(tmp_path / "repo")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-c", LOAD_FROM_HUB, *words(f"http://127.0.0.1:{free_port()}")]
        output = run(command, tmp_path / "log", status=1, env=environment)
        server.shutdown()
    assert output.count("loaded ['cat', 'dog'] 3 2") == 3 and "cannot reach the Hub" in output, output
    assert "--data PATH" in output and "--data synthetic" in output and "Traceback" not in output


def test_a_mistyped_hub_id_is_called_that(monkeypatch):
    def refuse(name):
        assert name == "lab/typo"
        raise RepositoryNotFoundError("401 Client Error", response=mock.MagicMock(headers={}))

    monkeypatch.setattr("huggingface_hub.dataset_info", refuse)
    assert "mistyped, or it is private" in refusal(load, "lab/typo:small")


def test_a_hub_sets_configurations_are_listed_and_can_be_named(tmp_path):
    for name, rows in ("small", 2), ("large", 3):
        write_parquet(tmp_path / f"set/{name}.parquet", [0] * rows, label=datasets.Value("int8"))
    listed = "".join(f"- config_name: {name}\n  data_files: {name}.parquet\n" for name in ("small", "large"))
    (tmp_path / "set/README.md").write_text(f"---\nconfigs:\n{listed}---\n")

    def rows(suffix):  # `datasets` reads a folder as it does a repository
        with hub.open_splits(hub.HubDataset(f"{tmp_path}/set{suffix}", "main"), tmp_path) as splits:
            return len(splits["train"])

    with mock.patch("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False):
        assert all(part in refusal(rows, "") for part in (":CONFIG", "small", "large")) and rows(":large") == 3


def test_a_hub_that_never_answers_is_given_up_on(monkeypatch):
    monkeypatch.setattr("common.data.hub.HUB_PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr("huggingface_hub.dataset_info", lambda name: threading.Event().wait())
    assert "no answer" in refusal(load, "lab/silent")
