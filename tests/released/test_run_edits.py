"""A script written for `Run`, edited as users edit it."""

from pathlib import Path

import pytest
from helpers import logged, refusal, results, rewind, train, weight_gap
from PIL import Image
from safetensors.torch import load_file

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "common/_released/template.py"
SHORT = "--limit-train 32 --limit-eval 9 --global-batch-size 8 --epochs 3 --log-every 1"
NO_SCHEDULER = [
    ("scheduler = OneCycleLR(optimizer, args.lr, total_steps=run.schedule_steps)", "scheduler = None"),
    ("scheduler.step()", "pass"),
]
UNPREPARED = ("loader, scheduler = accelerator.prepare(", "loader = accelerator.prepare("), (", scheduler)", ")")


def test_each_group_keeps_its_own_rate_under_our_schedule(edited, tmp_path):
    groups = '[{"params": model[0].parameters(), "lr": 3e-5}, {"params": model[1:].parameters()}], args.lr)'
    logging = "fit=fit, second=optimizer.param_groups[1]['lr'])  # KEEP"
    module = edited(SCRIPT, *NO_SCHEDULER, ("model.parameters(), args.lr)", groups), ("fit=fit)  # KEEP", logging))
    train(module, tmp_path / "run", SHORT, "--schedule linear")
    train(module, resumed := rewind(tmp_path / "run", tmp_path / "resumed", 8), SHORT, "--schedule linear")
    rows = [row for row in logged(resumed) if "lr" in row]
    for name, peak in ("lr", 3e-5), ("second", 0.01):
        assert [row[name] for row in rows] == pytest.approx([peak * (1 - step / 12) for step in range(12)])


def test_a_scheduler_that_will_not_be_saved_gets_a_warning(edited, tmp_path, capsys):
    train(edited(SCRIPT, *UNPREPARED), tmp_path / "run", SHORT)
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
    assert named in refusal(train, edited(SCRIPT, (old, new)), tmp_path / "run", SHORT, flags)


def test_a_scheduler_is_not_stretched_and_state_is_not_dropped(edited, tmp_path):
    train(edited(SCRIPT), tmp_path / "run", SHORT)
    assert "built for 12 steps" in refusal(train, edited(SCRIPT), tmp_path / "run", SHORT, "--epochs 4")
    stopped = rewind(tmp_path / "run", tmp_path / "stopped", 8)
    assert "1: scheduler" in refusal(train, edited(SCRIPT, *UNPREPARED), stopped, SHORT)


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
    module = edited(SCRIPT, ("from common.metrics import Means", OWN_METRIC + drawing))
    outcome = train(module, folder := tmp_path / "run", SHORT, draw=True)
    rows = [row for row in logged(folder) if "split" in row]
    assert outcome["validation"] == {"close": rows[-1]["close"], "each": [1, 1]}
    assert outcome["best_step"] == max(rows, key=lambda row: row["close"])["step"]
    assert (
        "ZeroDivisionError" in capsys.readouterr().err if drawing else Image.open(folder / "report.png").width == 1400
    )


def test_a_stop_during_evaluation_does_not_repeat_the_epochs_closing_code(edited, tmp_path):
    closing = "            scheduler.step()\n            run.stop.made = run.epoch == STOP_IN\n            for split in"
    module = edited(SCRIPT, ("scheduler.step()", "pass"), ("            for split in", closing))
    module.STOP_IN = 2
    with pytest.raises(SystemExit, match="75"):
        train(module, tmp_path / "stopped", SHORT, "--checkpoint-period 9")
    module.STOP_IN = None
    for name in "stopped", "whole":
        train(module, tmp_path / name, SHORT, "--checkpoint-period 9")
    assert results(tmp_path / "stopped")["resumed_from_step"] == 8
    assert weight_gap(tmp_path / "stopped", tmp_path / "whole") == 0


def test_results_hold_the_options_that_had_an_effect_and_the_log_the_rates_used(edited, tmp_path):
    by_hand = ("optimizer.step()", "optimizer.param_groups[0]['lr'] = 0.5; optimizer.step()")
    module = edited(
        SCRIPT, *NO_SCHEDULER, ("AdamW(model.parameters(), args.lr)", "Adadelta(model.parameters())"), by_hand
    )
    used = train(module, tmp_path, SHORT, "--schedule cosine")["options"]
    assert (used["optimizer"], used["lr"], used["schedule"]) == ("adadelta", 1.0, "the script's own")
    assert {row["lr"] for row in logged(tmp_path) if "lr" in row} == {0.5}
    assert train(module, tmp_path, SHORT, "--schedule cosine")["options"] == used


def test_a_run_that_stopped_early_stays_finished_and_its_script_goes_on(edited, tmp_path):
    ending = (
        "                        metrics.add(loss=fit + roughness, fit=fit)\n",
        "{0}            break\n    seen.append(run.step)\n",
    )
    module = edited(SCRIPT, (ending[0], ending[1].format(ending[0])), more="\nseen = []")
    assert train(module, tmp_path, SHORT) == train(module, tmp_path, SHORT) and module.seen == [4, 4]


def test_a_layer_in_evaluation_mode_stays_so(edited, tmp_path):
    train(
        edited(SCRIPT, *NO_SCHEDULER, ("*hidden,", "nn.BatchNorm1d(1).eval(), *hidden,"), (", weights=ema", "")),
        tmp_path,
        SHORT,
    )
    assert load_file(tmp_path / "model.safetensors")["0.num_batches_tracked"] == 0


def test_the_loaders_own_sampler_is_used(edited, tmp_path):
    loader = "torch.utils.data.DataLoader(range(99), 8, sampler=[7] * 32, collate_fn=lambda rows: collate(train, rows))"
    collate = """
seen = []
def collate(data, rows):
    seen.extend(rows)
    return torch.utils.data.default_collate([data[0]] * len(rows))
"""
    train(module := edited(SCRIPT, ("run.train_loader()", loader), more=collate), tmp_path, SHORT)
    assert set(module.seen) == {7}


def test_validation_does_not_share_trainings_random_numbers(edited):
    module = edited(SCRIPT)
    waves = module.NoisyWaves(4, 1.0, 0)
    data = module.Data.from_datasets(module.parse_args([]), waves, waves)
    assert not data.train.__getitems__([0])["noisy"].equal(data.evaluation[0].__getitems__([0])["noisy"])
