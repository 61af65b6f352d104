"""What a script of one's own may do on GPUs. Each function runs in every process, and asserts for itself."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import DistributedDataParallelKwargs, gather_object, set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from common import Accelerator
from common.errors import UserError


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


def prepared(folder, net=None, parts=None, **options):
    accelerator = Accelerator(run_dir=folder, config={}, **options)
    assert accelerator.device.type == "cuda"
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.randn(96, 4), torch.randint(2, (96,))), 12)
    net = net or mlp()
    optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in (parts(net) if parts else [net])]
    return accelerator, net, *accelerator.prepare(net, loader, *optimizers)


def fit(accelerator, net, model, loader, optimizer, loss=None, after_backward=None, counted=False):
    for _ in accelerator.epochs(loader, 2):
        for x, y in loader:
            value = loss(model, x, y) if loss else F.cross_entropy(model(x), y)
            accelerator.backward(value, count=(y >= 0).sum() if counted else None)
            if after_backward:
                after_backward(x)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.end_training()
    return net


def a_planted_cpu_tensor_fails(folder):
    with pytest.raises(RuntimeError, match="same device"):
        fit(*prepared(folder), loss=lambda model, x, y: model(x * torch.ones(4)).mean())


def a_finished_fold_is_freed(folder):
    for fold, options in enumerate([{}, {"bitwise": True, "micro_batch": 3}]):
        weight = weakref.ref(fit(*prepared(folder / str(fold), **options))[0].weight)
        gc.unfreeze()
        gc.collect()
        assert weight() is None


def a_loss_in_a_cuda_graphs_memory_is_logged(folder):
    storages = []

    def loss(model, x, y):
        for each in storages:  # as the graph's next call does
            torch._C._set_storage_data_ptr_access_error_msg(each._cdata, "overwritten by a subsequent run")
        value = F.cross_entropy(model(x), y)
        storages[:] = [value.untyped_storage()]
        return value

    fit(*prepared(folder), loss=loss)


def random_buffers_are_the_main_processs(folder):
    accelerator = Accelerator(run_dir=folder, config={})
    set_seed(0, device_specific=True)
    net = mlp()
    net.register_buffer("frequencies", torch.randn(4))
    net.register_buffer("mask", (torch.randn(5, 7) > 0).T)  # NCCL takes neither its layout nor its type
    accelerator.prepare(net)
    assert len(set(gather_object([(net.frequencies.sum().item(), str(net.mask.tolist()))]))) == 1


def bitwise_turns_tf32_off_after_accelerate(folder):
    accelerator, *rest = prepared(folder, bitwise=True, micro_batch=3)
    torch.backends.cuda.matmul.allow_tf32 = True  # as a later accelerator with a dynamo backend does
    fit(accelerator, *rest)
    assert not torch.backends.cuda.matmul.allow_tf32


def gathers_and_norms_keep_their_device(folder):
    accelerator, *rest = prepared(folder, micro_batch=3)

    def check(x):
        assert accelerator.gather_for_metrics(x.cpu()).device.type == "cpu"
        assert accelerator.gather_for_metrics(x).device == x.device
        assert accelerator.gather_for_metrics(list(x), use_gather_object=True)[0].device == x.device
        assert accelerator.clip_grad_norm_(rest[1].parameters(), 1).device == x.device

    fit(accelerator, *rest, after_backward=check)


def what_nccl_and_ddp_cannot_do_is_refused(folder):
    if Accelerator().num_processes == 1:
        return
    static = [DistributedDataParallelKwargs(static_graph=True)]
    with pytest.raises(UserError, match="static_graph"):
        fit(*prepared(folder / "static", micro_batch=3, kwargs_handlers=static))
    with pytest.raises(UserError, match="sparse=False"):
        fit(*prepared(folder / "sparse", nn.Embedding(9, 2, sparse=True)))


def a_count_on_the_gpu_may_be_zero(folder):
    def trained(name, count_of, **options):
        accelerator, net, model, loader, optimizer = prepared(folder / name, **options)
        for _ in accelerator.epochs(loader, 1):
            for x, y in loader:
                counts = (torch.arange(len(x), device=x.device) >= 0) & (x[:, 0] > 0.8)
                loss = (F.cross_entropy(model(x), y, reduction="none") * counts).sum() / counts.sum()
                accelerator.backward(loss, count=count_of(counts.sum()))
                optimizer.step()
                optimizer.zero_grad()
        accelerator.end_training()
        return net.state_dict()

    expected = trained("host", int)
    torch.testing.assert_close(trained("gpu", lambda count: count), expected)
    torch.testing.assert_close(trained("split", lambda count: count, micro_batch=2), expected)


def fp16_clips_however_it_was_unscaled(folder):
    ways = {
        "not": lambda accelerator, first, second: None,
        "scaler": lambda accelerator, first, second: accelerator.scaler.unscale_(second.optimizer),
        "wrapper": lambda accelerator, first, second: accelerator.scaler.unscale_(second),
        "the other": lambda accelerator, first, second: accelerator.unscale_gradients(first),
    }
    for name, unscale in ways.items():
        accelerator, net, model, loader, *both = prepared(folder / name, parts=lambda x: x[::2], mixed_precision="fp16")
        for _ in accelerator.epochs(loader, 1, max_updates=1):
            for x, y in loader:
                accelerator.backward(F.cross_entropy(model(x), y))
                unscale(accelerator, *both)
                before = nn.utils.parameters_to_vector(net.parameters()).detach()
                assert 0.05 < accelerator.clip_grad_norm_(net.parameters(), 0.01) < 5, name
                for optimizer in both:
                    optimizer.step()
        accelerator.end_training()
        moved = (nn.utils.parameters_to_vector(net.parameters()) - before).norm().item()
        assert moved == pytest.approx(0.1 * 0.01, rel=0.01), name


def one_fp16_overflow_skips_a_step_and_many_end_the_run(folder):
    def overflowing(steps):
        accelerator, *rest = prepared(folder / str(len(steps)), mixed_precision="fp16")
        scale = lambda: 1e6 if accelerator.updates in steps else 1  # noqa: E731
        for _ in accelerator.epochs(rest[2], 4):
            for x, y in rest[2]:
                accelerator.backward(F.cross_entropy(rest[1](x * scale()), y))
                rest[3].step()
                rest[3].zero_grad()
        accelerator.end_training()
        return accelerator.scaler.get_scale()

    assert overflowing([4]) < 2**16
    with pytest.raises(UserError, match="NaN or infinite"):
        overflowing(range(4, 99))


CASES = {name: each for name, each in dict(globals()).items() if getattr(each, "__module__", "") == __name__}
for helper in "mlp", "prepared", "fit":
    del CASES[helper]
