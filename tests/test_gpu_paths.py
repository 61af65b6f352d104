"""What a CPU can show of the GPU path."""

import pytest
import torch
from helpers import parse, refusal, script, train
from torch._subclasses import FakeTensorMode

from common import launch
from common.augment import _per_channel, move_masks, preprocess
from common.optim import build_optimizer, orthogonalise
from common.run._evaluation import as_saved
from common.run._statistics import Statistics, tracking_layers

AUGMENTED = "--flip --shift 0.1 --zoom 0.2 --crop 0.5 --jitter 0.2 --erase 0.2 --mean 0.5 --std 0.2"


@pytest.mark.parametrize(("name", "model"), [("cifar100", "compact"), ("segmentation", "unet")])
def test_a_pass_on_fake_cuda_tensors_meets_no_cpu_tensor(name, model):
    args = parse(name, AUGMENTED, "--model", model)
    network = script(name).build_model(args, {"classes": "abc"})
    with FakeTensorMode(), torch.no_grad():
        for layer in network.modules():
            for store in layer._parameters, layer._buffers:
                store |= {
                    k: torch.empty(v.shape, dtype=v.dtype, device="cuda:0") for k, v in store.items() if v is not None
                }
        images, keys = torch.empty(2, 16, 16, 3, dtype=torch.uint8, device="cuda:0"), torch.arange(2, device="cuda:0")
        outputs = [network(preprocess(images, args, keys)), orthogonalise(torch.empty(4, 9, device="cuda:0"))]
        outputs.append(move_masks(images.select(3, 0), args, keys))
        assert {output.device.type for output in outputs} == {"cuda"}
        with pytest.raises(RuntimeError, match="device"):
            outputs[0] + torch.ones(outputs[0].shape)
    _per_channel.cache_clear()


def test_combining_statistics_never_waits_for_the_device():
    statistics = Statistics(tracking_layers([torch.nn.BatchNorm1d(3, device="meta")]))  # where reading a value raises
    statistics.apply(change := statistics.take_change(0, 2))
    assert change.is_meta and change.shape == (7,)


def test_a_skipped_first_fp16_step_leaves_no_uninitialised_momentum():
    model, scaler = torch.nn.Linear(2, 1, bias=False), torch.amp.GradScaler("cpu")
    optimizer = build_optimizer(model, parse("regression", "--momentum 0.9 --lr 1"))
    before = model.weight.detach().clone()
    for value in torch.inf, 1.0:
        assert not optimizer.state
        scaler.scale(model(torch.full((2,), value)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    torch.testing.assert_close(model.weight, before - 1.9)


@pytest.mark.parametrize("plugin", ["FSDP", "DEEPSPEED"])
def test_sharding_plugins_are_refused_at_the_start(tmp_path, monkeypatch, plugin):
    monkeypatch.setenv(f"ACCELERATE_USE_{plugin}", "true")
    assert plugin in refusal(train, "regression", tmp_path) and not any(tmp_path.iterdir())


def test_an_nccl_failure_is_shown_whole():
    message = launch._network_failure("NCCL error in: utils.cpp\nError while creating shared memory segment")
    assert all(part in message for part in ("shared memory segment", "NCCL_DEBUG", "--shm-size"))


@pytest.mark.parametrize("bitwise", [False, True])
def test_gpu_settings(monkeypatch, capsys, bitwise):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    try:
        launch._tune_for_gpus(bitwise)
        assert "7 of this machine's 8 GPUs are idle" in capsys.readouterr().err
        with as_saved([]):
            assert not (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
        fast = {torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark}
        assert fast == {not bitwise} and torch.are_deterministic_algorithms_enabled() == bitwise
        if bitwise:
            with pytest.raises(RuntimeError) as error:
                torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
            assert "--bitwise cannot be kept" in refusal(launch._explain, RuntimeError, error.value, None)
    finally:
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = False
