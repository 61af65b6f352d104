"""timm's models and backbones."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from finished_runs import export, read, score
from helpers import predict, refusal, rewind, train, weight_gap
from made_data import noise, save
from PIL import Image
from safetensors.torch import load_file, save_file


@pytest.mark.slow
@pytest.mark.parametrize("model", ["convnext_atto", "vit_tiny_patch16_224"])
def test_timms_models_start_from_their_weights_resume_predict_and_export(root, model, tmp_path):
    (source := tmp_path / "source").mkdir()
    save_file(weights := timm.create_model(model).state_dict(), source / "model.safetensors")
    (source / "config.json").write_text(json.dumps({"architecture": model}))
    flags = "--epochs 2 --batch-size 9 --lr 1e-5 --clip-grad 1 --pretrained", source, "--data", root / "photos"
    outcome = train("cifar100", folder := tmp_path / "run", *flags)
    kernel = next(name for name in weights if weights[name].ndim == 4)
    assert outcome["options"]["model"] == model
    assert 0 < (load_file(folder / "model.safetensors")[kernel] - weights[kernel]).abs().max() < 1e-4
    train("cifar100", rewind(folder, tmp_path / "resumed", 2), *flags)
    assert weight_gap(tmp_path / "resumed", folder) == 0
    shutil.rmtree(source)
    predict(folder, photo := save(tmp_path / "one.png", noise(0, 32, 32)), tmp_path / "out.csv")
    logits = export(folder, tmp_path / "model.onnx").run(None, {"input": np.asarray(Image.open(photo))[None]})[0]
    confidence = float(read(tmp_path / "out.csv")[0]["confidence"])
    assert torch.tensor(logits).softmax(1).max().item() == pytest.approx(confidence, abs=1e-4)


def test_an_unknown_model_is_explained(tmp_path):
    flags = "--data synthetic --model resnet5"
    assert "timm.list_models()" in refusal(train, "cifar100", tmp_path, flags)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["convnext_atto", "test_vit", "swin_tiny_patch4_window7_224"])
def test_timms_backbones_segment_any_size_from_their_weights_and_export(root, model, tmp_path):
    (source := tmp_path / "source").mkdir()
    save_file(weights := timm.create_model(model).state_dict(), source / "model.safetensors")
    (source / "config.json").write_text(json.dumps({"architecture": model}))
    flags = "--recipe transfer --epochs 1 --image-size 45x37 --limit-train 2 --pretrained", source
    outcome = train("segmentation", folder := tmp_path / "run", *flags, "--data", root / "masks")
    first = next(each for each in weights.values() if each.ndim == 4)
    (trained,) = (each for each in load_file(folder / "model.safetensors").values() if each.shape == first.shape)
    assert 0 < (trained - first).abs().max() < 1e-4, "it starts from the weights, at its own learning rate"
    assert score(folder, root / "masks", tmp_path / "scores")[0] == outcome["test"]
    predict(folder, photo := save(tmp_path / "one.png", noise(0, 37, 45)), tmp_path / "out")
    logits = export(folder, tmp_path / "model.onnx").run(None, {"input": np.asarray(Image.open(photo))[None]})[0]
    assert (logits[0].argmax(0) == np.asarray(Image.open(tmp_path / "out/one.png"))).mean() > 0.99


def test_a_backbone_that_cannot_work_is_refused_by_name(tmp_path):
    flags = "--data synthetic --limit-train 2 --model"
    assert "nasnetalarg is none" in refusal(train, "segmentation", tmp_path, flags, "nasnetalarg")
    assert "inception_v3 gives no feature maps of 64×64" in refusal(
        train, "segmentation", tmp_path, flags, "inception_v3"
    )
    save_file({"other.weight": torch.ones(1)}, tmp_path / "other.safetensors")
    other = "test_convnext --pretrained", tmp_path / "other.safetensors"
    assert "do not fit test_convnext" in refusal(train, "segmentation", tmp_path, flags, *other)
