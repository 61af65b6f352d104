"""What of the GPU path the pretended GPUs in tests/pretend cannot show: switches, restarts and NCCL's messages."""

import copy
import functools
import subprocess
import sys
import threading
from datetime import timedelta
from unittest import mock

import pytest
import timm
import torch
from habits import fit, mlp, shuffled
from helpers import free_port, parse, refusal, train
from made_data import noise, save
from PIL import Image

from common import Accelerator, pretrained
from common.accelerator import errors
from common.accelerator.processes import launch
from common.accelerator.processes.watch import watch
from common.accelerator.saving.state import placed_like
from common.accelerator.steps.batchnorm import Statistics, tracking_layers
from common.accelerator.steps.gradients import has_compiled
from common.data import own_size
from common.optim import build_optimizer
from common.tools import as_saved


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
    error = torch.distributed.DistBackendError("NCCL error in: utils.cpp\nError while creating shared memory segment")
    with mock.patch.object(watch, "end", side_effect=SystemExit) as end, pytest.raises(SystemExit):
        watch.explain(type(error), error, None)
    message = end.call_args.args[0]
    assert all(part in message for part in ("shared memory segment", "NCCL_DEBUG", "--shm-size"))


@pytest.mark.parametrize("bitwise", [False, True])
def test_gpu_settings(monkeypatch, capsys, bitwise):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    try:
        errors.warned_of.clear()
        with mock.patch("torch.ones"):
            launch.check_gpus()
        launch.tune_gpus(bitwise)
        assert "7 of this machine's 8 GPUs are idle" in capsys.readouterr().err
        with as_saved([]):
            assert not (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
        fast = {torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark}
        assert fast == {not bitwise} and torch.are_deterministic_algorithms_enabled() == bitwise
        if bitwise:
            with pytest.raises(RuntimeError) as error:
                torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
            assert "bitwise cannot be kept" in refusal(watch.explain, RuntimeError, error.value, None)
    finally:
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = False


def test_sync_batchnorm_keeps_timms_activations_and_torchs_conversion_is_refused(tmp_path):
    model, images = timm.create_model("mobilenetv3_small_050", num_classes=2).eval(), torch.rand(2, 3, 32, 32)
    assert pretrained.with_sync_batchnorm(copy.deepcopy(model)).eval()(images).equal(model(images))
    broken = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert "dropped the activations" in refusal(fit, Accelerator(run_dir=tmp_path), broken)


def test_a_restart_clears_nccls_alarm_and_waits_longer_than_its_watchdog(monkeypatch):
    store = torch.distributed.TCPStore("127.0.0.1", free_port(), is_master=True)
    store.set("exception_dump", "0")
    monkeypatch.setattr(launch.dist, "rendezvous", rendezvous := mock.Mock(return_value=iter([(store, 0, 1)])))
    monkeypatch.setattr(launch.dist, "init_process_group", mock.Mock())
    launch.join_after_restarts("nccl", timedelta(seconds=5))
    assert not store.check(["exception_dump"]) and rendezvous.call_args.kwargs["timeout"].seconds > 5 + 60
    with pytest.raises(torch.distributed.DistError):  # a UserError would end the restarts
        launch.agree_on_attempt(store, 0, 2, patience=0.1)


def test_registered_tensors_come_back_where_they_lay():
    saved = {"mean": torch.ones(1), "generator": torch.ones(1), "best": [torch.ones(1)]}
    live = {"mean": torch.ones(1, device="meta"), "generator": torch.ones(1), "best": None}
    placed = placed_like(saved, live, torch.device("meta"))
    assert (placed["mean"].is_meta, placed["generator"].is_meta, placed["best"][0].is_meta) == (True, False, True)


def test_scoring_keeps_a_precision_that_was_set_the_newer_way():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with as_saved([]):
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_scoring_keeps_a_matmul_precision_readable(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        with as_saved([]):
            assert torch.get_float32_matmul_precision() == "highest"
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")


def test_leaving_a_group_that_waits_for_the_others_is_given_up(monkeypatch):
    others_came = threading.Event()
    monkeypatch.setattr(launch, "LEAVING_SECONDS", 0.05)
    monkeypatch.setattr(launch.dist, "is_initialized", lambda: True)
    monkeypatch.setattr(launch.dist, "destroy_process_group", left := mock.Mock(side_effect=others_came.wait))
    monkeypatch.setattr(launch, "leaver", functools.cache(launch.leaver.__wrapped__))
    launch.leaver()
    (leaving := threading.Thread(target=launch.leave_group)).start()
    leaving.join(60)
    still_waiting = leaving.is_alive()
    others_came.set()
    assert left.called and not still_waiting


@torch._dynamo.config.patch(optimize_ddp=True)
def test_bitwise_compiles_one_graph(tmp_path):
    fit(Accelerator(run_dir=tmp_path, bitwise=True, micro_batch=8), torch.compile(mlp(), backend="eager"))
    assert not torch._dynamo.config.optimize_ddp


def test_two_optimizers_are_clipped_and_unscaled_once_under_a_loss_scale(tmp_path):
    def trained(scaler):
        accelerator, net = Accelerator(run_dir=tmp_path / str(bool(scaler))), mlp()
        accelerator.scaler = scaler
        optimizers = [torch.optim.SGD(net[layer].parameters(), 0.5) for layer in (0, 2)]
        model, loader, *optimizers = accelerator.prepare(net, shuffled(), *optimizers)
        for _ in accelerator.epochs(loader, 2):
            for x, y in loader:
                accelerator.backward(torch.nn.functional.cross_entropy(model(x), y))
                accelerator.clip_grad_norm_(model.parameters(), 0.3)
                accelerator.clip_grad_value_(model.parameters(), 0.05)
                for each in optimizers:
                    each.step()
                    each.zero_grad()
        accelerator.end_training()
        return net.state_dict()

    torch.testing.assert_close(trained(scaler := torch.amp.GradScaler("cpu", growth_interval=3)), trained(None))
    assert scaler.get_scale() == 2**18


def test_fp16_on_a_cpu_is_recorded_as_the_float32_that_it_is(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Accelerator, "mixed_precision", "fp16")
    assert train("regression", tmp_path, "--max-steps 1")["mixed_precision"] == "no"
    assert "fp16 has no effect" in capsys.readouterr().err


def test_workers_are_forked_whatever_pythons_default():
    loader = Accelerator().prepare(shuffled(num_workers=1))
    assert loader.idle_shards[0].loader.multiprocessing_context.get_start_method() == "fork"


def test_workers_are_spawned_if_the_script_asks_for_that(monkeypatch):
    monkeypatch.setattr("multiprocessing.get_start_method", lambda allow_none: "spawn")
    loader = Accelerator().prepare(shuffled(num_workers=1))
    assert loader.idle_shards[0].loader.multiprocessing_context.get_start_method() == "spawn"


def test_a_gpu_without_kernels_stops_the_run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError("no kernel image is available")))
    assert "cannot compute on this GPU: no kernel image" in refusal(launch.check_gpus)


def test_gpus_that_torch_cannot_use_stop_the_run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert "driver may be too old" in refusal(Accelerator)


@pytest.mark.parametrize("tells", [True, False])
def test_a_mean_over_many_pixels_does_not_overflow_fp16_and_a_skipped_step_holds_no_schedule_back(tmp_path, tells):
    accelerator, net, largest = Accelerator(run_dir=tmp_path, micro_batch=2), torch.nn.Conv2d(1, 2, 1), []
    accelerator.scaler = torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    loader = torch.utils.data.DataLoader(torch.randn(8, 1, 64, 64), 4)
    model, optimizer, loader, scheduler = accelerator.prepare(net, optimizer, loader, scheduler)
    for _ in accelerator.epochs(loader, 1):
        for x in loader:
            (logits := model(x)).register_hook(lambda gradient: largest.append(gradient.sum((0, 2, 3)).abs().max()))
            loss = torch.nn.functional.cross_entropy(logits, torch.ones(2, 64, 64).long())
            accelerator.backward(loss, count=2 * 64 * 64 if tells else None)
            if accelerator.sync_gradients and not accelerator.updates:
                net.bias.grad.fill_(torch.inf)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    assert max(largest) < torch.finfo(torch.float16).max and scheduler.scheduler.last_epoch == 2


@pytest.mark.parametrize("way", [torch.nn.Module.compile, torch.compile])
def test_compiling_is_noticed_in_any_way(monkeypatch, way):
    monkeypatch.setitem(torch._dynamo.utils.counters["stats"], "unique_graphs", 0)
    torch._dynamo.reset()
    net = Doubling()
    assert not has_compiled()
    compiled = way(net, backend="eager")
    (net if compiled is None else compiled)(torch.ones(1, 2))
    assert has_compiled()


class Doubling(torch.nn.Module):
    def forward(self, x):
        return 2 * x


def test_a_resampled_position_embedding_is_not_trained():
    backbone = pretrained.timm_backbone("vit_tiny_patch16_224", [32, 32])
    assert [name for name, each in backbone.named_parameters() if not each.requires_grad] == ["model.model.pos_embed"]


def test_loader_workers_outlive_ctrl_c_on_a_mac():
    code = "import os, signal, sys; from common.accelerator import obey_only_parent; sys.platform = 'darwin'; "
    subprocess.run([sys.executable, "-c", code + "obey_only_parent(); os.kill(os.getpid(), signal.SIGINT)"], check=True)


def test_reading_an_image_leaves_pillows_guard_on(tmp_path):
    own_size(save(tmp_path / "a.png", noise(0)))
    assert Image.MAX_IMAGE_PIXELS
