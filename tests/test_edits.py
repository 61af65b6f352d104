"""Copies of the scripts, edited as users edit them."""

import importlib.util
import json
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, logged, parse, refusal, results, rewind, script_file, train, weight_gap
from PIL import Image

from common import options

SHORT = "--limit-train 32 --limit-eval 9 --global-batch-size 8 --epochs 3 --log-every 1"
NO_SCHEDULER = [
    ("scheduler = OneCycleLR(optimizer, args.lr, total_steps=run.schedule_steps)", "scheduler = None"),
    ("scheduler.step()", "pass"),
]


@pytest.fixture
def edited(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "code")

    def load(name, *edits):
        text = script_file(name).read_text()
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        (path := tmp_path / "code" / f"{name}.py").parent.mkdir(exist_ok=True)
        path.write_text(text)
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        exec(compile(text, path, "exec"), vars(module))
        monkeypatch.setitem(sys.modules, name, module)
        return module

    return load


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_changed_model_is_refused_everywhere_and_nothing_is_touched(edited, tmp_path, capsys):
    (table := tmp_path / "new.csv").write_text(",".join(f"x{n}" for n in range(20)) + "\n" + ",".join("1" * 20))
    train(edited("regression"), finished := tmp_path / "run", SHORT)
    stopped = rewind(finished, tmp_path / "stopped", 8)
    before, tanh, predictor = (
        snapshot(finished) | snapshot(stopped),
        edited("regression", ("nn.ReLU", "nn.Tanh")),
        edited("predict"),
    )
    for folder in finished, stopped:
        assert "layer 1 is Tanh, but was ReLU" in refusal(train, tanh, folder, SHORT)
        assert "layer 1 is Tanh" in refusal(
            predictor.main, parse("predict", folder, table, "--output", tmp_path / "o.csv")
        )
    assert snapshot(finished) | snapshot(stopped) == before
    predictor.main(parse("predict", finished, table, "--allow-changed-model --output", tmp_path / "o.csv"))
    assert train(tanh, stopped, SHORT, "--allow-changed-model")["resumed_from_step"] == 8
    assert capsys.readouterr().err.count("the model differs") == 2
    assert len(list(stopped.glob("source/regression*.py"))) == 2


def test_any_other_edit_gets_a_warning_on_a_finished_run_too(edited, tmp_path, capsys):
    outcome = train(edited("regression"), tmp_path / "run", SHORT)
    assert "regression.py --output-dir" in outcome["command"] and outcome["working_folder"] and "git_commit" in outcome
    assert (tmp_path / "run/source/regression.py").read_text() == script_file("regression").read_text()
    with pytest.raises(SystemExit, match="^0$"):
        train(edited("regression", ("F.mse_loss", "F.l1_loss")), tmp_path / "run", SHORT)
    assert "regression.py has changed" in capsys.readouterr().err


def test_an_upgrade_that_changes_a_librarys_layers_is_no_refusal(edited, tmp_path, monkeypatch, capsys):
    train(module := edited("regression"), tmp_path / "run", SHORT)
    monkeypatch.setattr(torch.nn, "ReLU", torch.nn.ReLU6)
    monkeypatch.setattr("common.run._origin.version", lambda name: "99")
    assert train(module, rewind(tmp_path / "run", tmp_path / "later", 8), SHORT)["resumed_from_step"] == 8
    assert "is ReLU6, but was ReLU" in capsys.readouterr().err


def test_each_group_keeps_its_own_rate_under_our_schedule(edited, tmp_path):
    groups = '[{"params": model[0].parameters(), "lr": 3e-5}, {"params": model[1:].parameters()}], args.lr)'
    logging = "fit=fit, second=optimizer.param_groups[1]['lr'])  # KEEP"
    module = edited("template", *NO_SCHEDULER, ("model.parameters(), args.lr)", groups), ("fit=fit)  # KEEP", logging))
    train(module, tmp_path / "run", SHORT, "--schedule linear")
    train(module, resumed := rewind(tmp_path / "run", tmp_path / "resumed", 8), SHORT, "--schedule linear")
    rows = [row for row in logged(resumed) if "lr" in row]
    for name, peak in ("lr", 3e-5), ("second", 0.01):
        assert [row[name] for row in rows] == pytest.approx([peak * (1 - step / 12) for step in range(12)])


def test_a_scheduler_that_will_not_be_saved_gets_a_warning(edited, tmp_path, capsys):
    unprepared = ("loader, scheduler = accelerator.prepare(", "loader = accelerator.prepare("), (", scheduler)", ")")
    train(edited("template", *unprepared), tmp_path / "run", SHORT)
    assert "OneCycleLR will not be saved" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "flags", "named"),
    [
        ("run.train_loader()", "torch.utils.data.DataLoader(train, 8)", "", "exact resume would be lost"),
        ("in run.batches(loader)", "in []", "", "run.batches(loader)"),
        ("train=train", "train=torch.utils.data.ChainDataset([])", "", "iterable"),
        ("run.end_batch(", "dict(loss=", "", "call run.end_batch"),
        ("fit=fit)\n\n", "fit=fit.mean())\n\n", "", "one value per sample"),
        ("accelerator.backward(", "torch.autograd.backward(", "--batch-size 2", "accelerator.backward"),
        ("accumulate(model)", "accumulate(optimizer.zero_grad())", "--batch-size 2", "zero_grad"),
        ("checkpointing(ema)", "checkpointing(ema); scheduler.scheduler.mine = Run", "", "without running code"),
        ('lowest="fit"', 'lowest="fat"', "", "no score fat"),
        ("*hidden,", "*hidden, nn.utils.spectral_norm(nn.Conv1d(16, 16, 1)),", "--bitwise --batch-size 2", "buffer"),
    ],
)  # fmt: skip
def test_what_would_lose_a_guarantee_is_refused(edited, tmp_path, old, new, flags, named):
    assert named in refusal(train, edited("template", (old, new)), tmp_path / "run", SHORT, flags)


def test_a_scheduler_is_not_stretched_and_state_is_not_dropped(edited, tmp_path):
    train(edited("template"), tmp_path / "run", SHORT)
    assert "built for 12 steps" in refusal(train, edited("template"), tmp_path / "run", SHORT, "--epochs 4")
    stopped = rewind(tmp_path / "run", tmp_path / "stopped", 8)
    assert "1: scheduler" in refusal(train, edited("template", *NO_SCHEDULER), stopped, SHORT)


OWN_METRIC = """
from common.metrics import Metrics
class Means(Metrics):
    headline = "close"
    def __init__(self, lowest): super().__init__()
    def add(self, loss, fit): self.add_sums(close=(fit < 0.45).sum(), count=len(fit))
    def scores(self): return {"close": self.sums["close"] / self.sums["count"], "each": torch.ones(2)}
"""


@pytest.mark.parametrize("drawing", ["", "    def draw(self, figure, split): 1 / 0"])
def test_a_metric_of_ones_own_is_reported_whatever_becomes_of_the_drawing(edited, tmp_path, drawing, capsys):
    module = edited("template", ("from common.metrics import Means", OWN_METRIC + drawing))
    outcome = train(module, folder := tmp_path / "run", SHORT, draw=True)
    rows = [row for row in logged(folder) if "split" in row]
    assert outcome["validation"] == {"close": rows[-1]["close"], "each": [1, 1]}
    assert outcome["best_step"] == max(rows, key=lambda row: row["close"])["step"]
    assert (
        "ZeroDivisionError" in capsys.readouterr().err if drawing else Image.open(folder / "report.png").width == 1400
    )


def test_a_stop_during_evaluation_does_not_repeat_the_epochs_closing_code(edited, tmp_path):
    closing = "            scheduler.step()\n            run.stop.made = run.epoch == STOP_IN\n            for split in"
    module = edited("template", ("scheduler.step()", "pass"), ("            for split in", closing))
    module.STOP_IN = 2
    with pytest.raises(SystemExit, match="75"):
        train(module, tmp_path / "stopped", SHORT, "--checkpoint-period 9")
    module.STOP_IN = None
    for name in "stopped", "whole":
        train(module, tmp_path / name, SHORT, "--checkpoint-period 9")
    assert results(tmp_path / "stopped")["resumed_from_step"] == 8
    assert weight_gap(tmp_path / "stopped", tmp_path / "whole") == 0


def test_plain_flags_yield_to_the_recipe_and_unknown_recipe_keys_are_reported(capsys, tmp_path):
    parser = options.Parser("mine.py", "", {"only": {"hidden_size": 7, "learning_rate": 1, "batch_size": 2}})
    parser.add_argument("--hidden_size", type=int, default=3)
    parser.add_argument("--vocabulary", type=type(tmp_path), default="words.txt")
    parser.flag("--workers", 4, "a flag of the script's own, by the name of one of ours", type=int)
    args = parser.resolve([])
    assert (args.hidden_size, args.given, parser.resolve(["--hidden-size=9"]).hidden_size) == (7, [], 9)
    assert {"vocabulary": "words.txt", "workers": 4}.items() <= json.loads(json.dumps(options.experiment(args))).items()
    assert "learning_rate" in capsys.readouterr().err


def test_the_template_is_short_and_loads_no_reader():
    assert len(script_file("template").read_text().splitlines()) < 100
    code = "import sys, common.scripts.template; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).split()
    assert {name for name in loaded if name.startswith("common.data.")} == {
        "common.data.splits",
        "common.data._hold_out",
    }
