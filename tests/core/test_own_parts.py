"""What a script of one's own may take from `common`: metrics, tied weights, and the guards for schedulers."""

import pytest
import torch
from habits import fit, mlp, table
from helpers import refusal, results
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader

from common import Accelerator
from common.metrics import Means, Metrics


def test_means_are_over_samples_and_refuse_a_batchs_mean():
    means = Means()
    means.add(error=torch.tensor([1.0, 2, 3]))
    means.add(error=torch.tensor([10.0]))
    assert means.result() == {"samples": 4, "error": 4}
    assert "one value per sample" in refusal(lambda: means.add(error=torch.tensor(1.0)))


@pytest.mark.parametrize("breaks", [False, True])
def test_a_metric_of_ones_own_is_reported_whatever_becomes_of_its_drawing(tmp_path, breaks, capsys):
    class Close(Metrics):
        def scores(self):
            return {"close": self.sums["close"] / 4, "each": torch.ones(2)}

        def draw(self, figure, split):
            figure.set_facecolor("red" if not breaks else 1 / 0)

    accelerator, metrics = Accelerator(run_dir=tmp_path, config={}), Close()
    metrics.add_sums(close=torch.tensor(1))
    metrics.add_sums(close=torch.tensor(2))
    fit(accelerator, mlp(), opening=lambda *_: accelerator.log(metrics.result(), split="validation"))
    assert results(tmp_path)["validation"] == {"close": 0.75, "each": [1, 1]}
    if breaks:
        assert "ZeroDivisionError" in capsys.readouterr().err
    else:
        assert Image.open(tmp_path / "report.png").getpixel((700, 800))[:3] == (255, 0, 0)


def test_tied_weights_are_saved_under_each_name(tmp_path):
    net = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    net[1].weight = net[0].weight
    fit(Accelerator(run_dir=tmp_path, config={}), net)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(net.state_dict()))


def scheduled(folder, epochs, with_scheduler=True):
    accelerator, net = Accelerator(run_dir=folder, config={}, allow_changed_model=True), mlp()
    model, optimizer, loader = accelerator.prepare(net, SGD(net.parameters(), 0.1), DataLoader(table(32), 8))
    scheduler = with_scheduler and accelerator.prepare(lr_scheduler.CosineAnnealingLR(optimizer, 4 * epochs))
    for _ in accelerator.epochs(loader, epochs):
        for x, _ in loader:
            accelerator.backward(model(x).mean())
            optimizer.step()
            if scheduler:
                scheduler.step()
    accelerator.end_training()


def test_a_scheduler_is_neither_stretched_nor_dropped(tmp_path):
    scheduled(tmp_path, 3)
    assert "built for 12 steps" in refusal(scheduled, tmp_path, 4)
    assert "scheduler" in refusal(scheduled, tmp_path, 3, False)
