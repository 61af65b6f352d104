"""python pretend_cuda.py SCRIPT [FLAGS], under any launcher: runs a script on pretended GPUs, with real values.

Our CUDA branches and Accelerate's multi-GPU path run as they are, and collectives refuse what NCCL refuses. It cannot
show streams, CUDA graphs, real kernels, NCCL's hangs or speed. It patches private names of torch, so suspect it first.
"""

import os
import runpy
import sys
import threading
import types

import torch
import torch._dynamo  # before the pretence: it asks the driver on import
import torch.distributed as dist
from pretend_devices import CPU, GENERATORS, GPUS, Pretence, current_gpu, number, place, tensors, this_thread

COLLECTIVES = ["allreduce", "broadcast", "allgather", "_allgather_base", "all_gather_single", "alltoall_base"]
COLLECTIVES += ["all_to_all_single", "reduce", "send", "recv"]


def wrap(owner, name):
    """The decorated function takes the place of `owner.name`, and gets the original first."""

    def replace(new):
        old = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: new(old, *args, **kwargs))

    return replace


def pretend_gpus():
    def set_device(device):
        this_thread.gpu = number(device)

    def gpu(device="cuda"):
        return number("cuda" if device is None else device)

    properties = types.SimpleNamespace(name="Pretended", major=9, minor=0, total_memory=2**34)
    stream = types.SimpleNamespace(is_capturing=lambda: False, synchronize=lambda: None)
    constants = {
        "is_available": True,
        "is_initialized": True,
        "device_count": GPUS,
        "is_bf16_supported": True,
        "get_device_name": "Pretended",
        "get_device_properties": properties,
        "get_device_capability": (9, 0),
        "mem_get_info": (2**34, 2**34),
        "is_current_stream_capturing": False,
        "synchronize": None,
        "empty_cache": None,
        "_lazy_init": None,
        "current_stream": stream,
    }
    for module in torch.cuda, torch.accelerator:
        for name, value in constants.items():
            if hasattr(module, name):
                setattr(module, name, lambda *_, value=value, **__: value)
    torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
    torch.cuda.current_device = torch.accelerator.current_device_index = current_gpu
    torch.cuda.set_device = torch.accelerator.set_device_index = set_device
    torch.cuda.default_generators = GENERATORS
    torch.cuda.manual_seed_all = lambda seed: [each.manual_seed(seed) for each in GENERATORS]
    torch.cuda.get_rng_state = lambda device="cuda": GENERATORS[gpu(device)].get_state()
    torch.cuda.set_rng_state = lambda state, device="cuda": GENERATORS[gpu(device)].set_state(state)

    @wrap(torch.autograd, "_engine_run_backward")
    def _(old, *args, **kwargs):  # hooks and custom functions are checked too
        before, this_thread.in_backward = getattr(this_thread, "in_backward", False), True
        try:
            with Pretence():
                return old(*args, **kwargs)
        finally:
            this_thread.in_backward = before

    @wrap(threading.Thread, "_bootstrap_inner")
    def _(old, self):
        with Pretence():
            old(self)

    @wrap(torch._C, "_group_tensors_by_device_and_dtype")
    def _(old, *args):
        return {(lists[0][0].device, key[1]): (lists, rest) for key, (lists, rest) in old(*args).items()}

    @wrap(torch.autocast, "__init__")
    def _(old, self, device_type, *args, **kwargs):
        old(self, "cpu", *args, **kwargs)

    @wrap(torch.futures.Future, "__init__")
    def _(old, self, devices=None):
        old(self)

    def tag(saved):
        return f"cuda:{saved.gpu}" if getattr(saved, "gpu", CPU) != CPU else None

    def restore(loaded, location):
        if location.startswith("cuda"):
            loaded.gpu = number(location)
            return loaded

    torch.serialization.register_package(1, tag, restore)


def pretend_nccl():
    os.environ["PYTORCH_DDP_USE_SIDE_STREAM"] = "0"

    @wrap(dist, "init_process_group")
    def _(old, backend=None, **kwargs):
        assert backend == "nccl", backend
        old("gloo", **kwargs)

    dist.distributed_c10d._get_object_coll_device = lambda group=None: "cuda"

    @wrap(dist, "barrier")
    def _(old, *args, device_ids=None, **kwargs):
        with torch._C.DisableTorchFunction():
            return old(*args, **kwargs)

    for name in (name for name in COLLECTIVES if hasattr(dist.ProcessGroup, name)):

        @wrap(dist.ProcessGroup, name)
        def _(old, *args, name=name, **kwargs):
            for each in tensors([args, kwargs]):
                if place(each) == CPU:
                    raise RuntimeError(f"No backend type associated with device type cpu ({name})")
                if place(each) != int(os.environ["LOCAL_RANK"]):
                    raise RuntimeError(f"Duplicate GPU detected: {name} was given a tensor on cuda:{place(each)}")
                if each.is_sparse:
                    raise RuntimeError("NCCL does not support all_reduce with sparse tensors.")
                if not each.is_contiguous():
                    raise ValueError(f"Tensors must be contiguous ({name})")
                if each.dtype == torch.int16:
                    raise TypeError("Input tensor data type is not supported for NCCL process group")
            if name in ("_allgather_base", "all_gather_single"):  # NCCL minds only the counts, and gloo the shapes
                args = args[0], args[1].view(-1), args[2].view(-1), *args[3:]
            return old(*args, **kwargs)


def pretend():
    """For the rest of this process."""
    Pretence.process = os.getpid()
    pretend_gpus()
    pretend_nccl()
    Pretence().__enter__()


if __name__ == "__main__":
    sys.argv = sys.argv[1:]
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
    pretend()
    runpy.run_path(sys.argv[0], run_name="__main__")
