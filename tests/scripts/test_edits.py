"""Copies of the scripts, edited as users edit them."""

import pytest
import torch
from helpers import logged, parse, refusal, rewind, script_file, train, weight_gap
from PIL import Image
from safetensors.torch import load_file

SHORT = "--limit-train 32 --limit-eval 9 --global-batch-size 8 --epochs 3 --log-every 1"
REGRESSION = script_file("regression")
WITH_TANH = "\ndef build_model(args, spec): return nn.Sequential(nn.Linear(20, 5), nn.Tanh(), nn.Linear(5, 1))"


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_changed_model_is_refused_everywhere_and_nothing_is_touched(edited, tmp_path, capsys):
    (table := tmp_path / "new.csv").write_text(",".join(f"x{n}" for n in range(20)) + "\n" + ",".join("1" * 20))
    train(edited(REGRESSION), finished := tmp_path / "run", SHORT)
    stopped = rewind(finished, tmp_path / "stopped", 8)
    before, tanh, predictor = (
        snapshot(finished) | snapshot(stopped),
        edited(REGRESSION, more=WITH_TANH),
        edited(script_file("predict")),
    )
    for folder in finished, stopped:
        assert "layer 1 is Tanh, but was ReLU" in refusal(train, tanh, folder, SHORT)
        assert "layer 1 is Tanh" in refusal(
            predictor.main, parse("predict", folder, table, "--output", tmp_path / "o.csv")
        )
    assert snapshot(finished) | snapshot(stopped) == before
    predictor.main(parse("predict", finished, table, "--allow-changed-model --output", tmp_path / "o.csv"))
    assert train(tanh, stopped, SHORT, "--allow-changed-model")["resumed_from_step"] == 8


def test_an_edited_loss_is_another_run_whose_old_weights_still_predict(edited, tmp_path):
    (table := tmp_path / "new.csv").write_text(",".join(f"x{n}" for n in range(20)) + "\n" + ",".join("1" * 20))
    outcome = train(edited(REGRESSION), folder := tmp_path / "run", flags := f"{SHORT} --model ensemble")
    assert "regression.py --recipe" in outcome["command"] and outcome["working_folder"] and "git_commit" in outcome
    assert not list(folder.rglob("*.py")), "no pattern finds every secret in code"
    assert train(edited(REGRESSION, more="# a comment"), folder, flags) == outcome
    assert "regression.py has been edited" in refusal(train, edited(REGRESSION, ("mse_loss", "l1_loss")), folder, flags)
    predictor, command = edited(script_file("predict")), parse("predict", folder, table, "--output", tmp_path / "o.csv")
    predictor.main(command)
    edited(REGRESSION, ("F.relu(layer", "torch.tanh(layer"))
    assert "no longer gives its stored output" in refusal(predictor.main, command)


def test_a_layer_that_a_library_has_changed_is_named(edited, tmp_path, monkeypatch):
    train(module := edited(REGRESSION), tmp_path / "run", SHORT)
    monkeypatch.setattr(torch.nn, "ReLU", torch.nn.ReLU6)
    assert "is ReLU6, but was ReLU" in refusal(train, module, rewind(tmp_path / "run", tmp_path / "later", 8), SHORT)


FASHION = script_file("fashion_mnist")
GREY = f"{SHORT} --data synthetic --image-size 8 --lr 0.05"


def trained_and_resumed(module, tmp_path, *flags):
    outcome = train(module, tmp_path / "run", GREY, *flags)
    assert train(module, rewind(tmp_path / "run", tmp_path / "resumed", 8), GREY, *flags)["resumed_from_step"] == 8
    assert weight_gap(tmp_path / "resumed", tmp_path / "run") == 0
    assert logged(tmp_path / "resumed") == logged(tmp_path / "run")
    return outcome


def test_another_model(edited, tmp_path):
    convolutional = "nn.Conv2d(1, 4, 3, padding=1), nn.Flatten(), nn.Linear(4 * width * height, 512),"
    module = edited(FASHION, ("nn.Flatten(),\n        nn.Linear(width * height, 512),", convolutional))
    trained_and_resumed(module, tmp_path)
    assert load_file(tmp_path / "run/model.safetensors")["0.weight"].shape == (4, 1, 3, 3)


def test_another_loss_is_the_validation_loss_too(edited, tmp_path):
    ours = 'F.cross_entropy(logits, labels, label_smoothing=label_smoothing, reduction="none")'
    module = edited(FASHION, (ours, 'F.multi_margin_loss(logits, labels, reduction="none")'))
    outcome = trained_and_resumed(module, tmp_path)
    data = module.load_images(args := parse("fashion_mnist", GREY), 1, 10)
    (model := module.build_model(args, data.spec)).load_state_dict(load_file(tmp_path / "run/model.safetensors"))
    images, labels, _ = data.evaluation[-1].__getitems__(range(9))
    expected = torch.nn.functional.multi_margin_loss(model(module.preprocess(images, args)), labels).item()
    assert outcome["test"]["loss"] == pytest.approx(expected, rel=1e-5)


OWN_DATA = """    spec = {"classes": ["dark", "bright"], "image_size": [8, 8]}
    train_loader = DataLoader(Mine(32), args.global_batch_size, shuffle=True)
    eval_loaders = {"validation": DataLoader(Mine(9), 4)}
    class_weights = torch.ones(2, device=accelerator.device)
"""
MINE = """
import torch
class Mine(torch.utils.data.Dataset):
    def __init__(self, count): self.count = count
    def __len__(self): return self.count
    def __getitem__(self, index): return torch.rand(1, 8, 8) + 2 * (index % 2) - 1.5, index % 2
"""


def test_a_plain_dataset_of_ones_own(edited, tmp_path):
    text = FASHION.read_text()
    ours = text[text.index("    data = load_images") : text.index("\n    model = build_model")]
    module = edited(FASHION, (ours, OWN_DATA), ("schedule_steps, data)", "schedule_steps)"), more=MINE)
    assert trained_and_resumed(module, tmp_path)["validation"]["accuracy"] == 1
    train(module, tmp_path / "drawn", GREY, draw=True)
    assert Image.open(tmp_path / "drawn/report.png").height > 900, "it has the panel of sample images"


def test_another_scheduler_with_two_parameter_groups(edited, tmp_path):
    groups = '[{"params": model[1].parameters(), "lr": 0.01}, {"params": model[2:].parameters()}]'
    module = edited(
        FASHION,
        ("build_optimizer(model, args)", f"torch.optim.SGD({groups}, args.lr)"),
        ("build_scheduler(optimizer, args, schedule_steps)", "torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)"),
        more="import torch",
    )
    trained_and_resumed(module, tmp_path)
    rows = [row for row in logged(tmp_path / "resumed") if "lr" in row]
    for name, first in ("lr", 0.01), ("lr_2", 0.05):
        assert [row[name] for row in rows] == pytest.approx([first * 0.5 ** (step // 5) for step in range(12)])


def test_a_baseline_score_before_training(edited, tmp_path):
    baseline = 'accelerator.log(evaluate(accelerator, model, eval_loaders["test"], spec), split="baseline")'
    module = edited(FASHION, ("    for epoch in accelerator", f"    {baseline}\n    for epoch in accelerator"))
    outcome = trained_and_resumed(module, tmp_path)
    assert outcome["scored_at_step"]["baseline"] == 0 and outcome["baseline"]["loss"] > outcome["test"]["loss"]
