"""export.py."""

import json
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from finished_runs import every_script, export
from helpers import ROOT, refusal, results, script

from common import tools


def trained_model(folder):
    return tools.TrainedModel(folder, ROOT / "scripts", False, False, torch.device("cpu"))


@every_script
def test_the_onnx_file_gives_the_runs_answers(root, name, tmp_path):
    session = export(root / name, tmp_path / "model.onnx")
    model = trained_model(root / name)
    test = script("score").load(model, {}).evaluation[-1]
    inputs, truth, _ = test.__getitems__(range(len(test)))
    outputs, notes = torch.tensor(session.run(None, {"input": inputs.numpy()})[0]), session.get_modelmeta()
    if name == "regression":
        errors = outputs[:, 0] - (truth * model.spec["target"]["std"] + model.spec["target"]["mean"])
        assert errors.abs().mean().item() == pytest.approx(results(root / name)[test.name]["mae"], rel=1e-4)
    else:
        assert inputs.dtype == torch.uint8 and json.loads(notes.custom_metadata_map["classes"]) == model.spec["classes"]
        loss = F.cross_entropy(outputs, truth.long(), ignore_index=-1).item()
        assert loss == pytest.approx(results(root / name)[test.name]["loss"], rel=1e-3, abs=1e-5)
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


def test_an_export_that_disagrees_is_not_written(root, tmp_path):
    module = script("export")
    wrong = module.convert(torch.nn.Linear(3, 1).eval(), trained_model(root / "regression").spec)
    with mock.patch.object(module, "convert", return_value=wrong):
        assert "differ" in refusal(export, root / "regression", tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
