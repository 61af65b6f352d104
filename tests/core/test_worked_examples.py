"""The manual's examples give what plain PyTorch gives on one process."""

import pytest
import torch
import torch.nn.functional as F
from helpers import logged, results, run_in_groups
from safetensors.torch import load_file
from worked_examples import SAMPLES, parts, stage_parts

every_size = pytest.mark.parametrize("size", [1, 2, 3])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    run_in_groups("core/worked_examples", root := tmp_path_factory.mktemp("examples"), (1, 2, 3))
    return root


def plain(accumulation, steps):
    model, optimizer, loader = parts()
    batches = list(loader)
    epoch = [batches[start : start + accumulation] for start in range(0, len(batches), accumulation)]
    losses = []
    for step in (epoch * steps)[:steps]:
        for inputs, labels in step:
            losses.append(F.cross_entropy(model(inputs), labels, reduction="none"))
            (losses[-1].mean() / accumulation).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), torch.cat(losses).detach()


@every_size
def test_the_exact_mean_is_exact(root, size):
    _, losses = plain(1, 21)
    means = [row["mean_loss"] for row in logged(root / f"mean-{size}") if "mean_loss" in row]
    assert means == pytest.approx(losses.view(3, SAMPLES).mean(1).tolist(), rel=1e-5)
    assert results(root / f"mean-{size}")["world_size"] == size


@every_size
def test_a_loop_over_steps_closes_its_accumulation_at_each_epochs_end(root, size):
    weights, _ = plain(3, 10)
    torch.testing.assert_close(load_file(root / f"steps-{size}/model.safetensors"), weights)
    assert [results(root / f"steps-{size}")[name] for name in ("world_size", "steps")] == [size, 10]


@every_size
def test_two_stages_train_as_in_plain_pytorch_and_resume_in_the_second(root, size):
    model, dataset = stage_parts().values()
    for trained, rate in (model.head, 0.1), (model, 0.01):
        optimizer = torch.optim.SGD(trained.parameters(), rate)
        for inputs, labels in list(torch.utils.data.DataLoader(dataset, 32)) * 3:
            model.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    whole, resumed = (root / f"{name}-{size}/all" for name in ("whole", "resumed"))
    torch.testing.assert_close(load_file(whole / "model.safetensors"), dict(model.state_dict()))
    assert (whole / "model.safetensors").read_bytes() == (resumed / "model.safetensors").read_bytes()
    assert [results(resumed)[name] for name in ("world_size", "resumed_from_step")] == [size, 7]
