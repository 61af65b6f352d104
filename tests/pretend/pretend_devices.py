"""CPU tensors that pretend to lie on GPUs.

A tensor's storage carries the number of its pretended GPU. Python sees `cuda:N`, while C++ (autograd, DDP's reducer,
gloo) sees the CPU. Mixing devices raises as it does on CUDA, and each place where the host would wait is counted.
"""

import collections
import os
import sys
import threading

import torch
import torch.distributed as dist
from pretend_batchnorm import KERNELS
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = -1
GPUS = 2
GENERATORS = tuple(torch.Generator() for _ in range(GPUS))
READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero", "bincount", "unique", "equal"}
DRAWS = ("rand", "dropout", "bernoulli", "normal", "uniform", "multinomial", "exponential_")
MAY_MIX = {"copy_", "_foreach_copy_", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "__deepcopy__"}

this_thread = threading.local()
waits = collections.Counter()  # by the line that waits
copied = collections.Counter()  # bytes, by where they go


def current_gpu():
    return getattr(this_thread, "gpu", 0)  # each thread begins on the first


def storage(tensor):
    with torch._C.DisableTorchFunction():
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def place(tensor):
    """What C++ has made during a backward pass is a gradient or a bucket, and so lies on the GPU."""
    return getattr(storage(tensor), "gpu", current_gpu() if getattr(this_thread, "in_backward", False) else CPU)


def put(tensor, gpu):
    if not tensor.is_meta:
        storage(tensor).gpu = gpu
    return tensor


def number(device):
    """None for a device that is neither the CPU nor a GPU."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda":
        return current_gpu() if device.index is None else device.index
    return CPU if device.type == "cpu" else None


def device_of(gpu):
    return torch.device("cpu") if gpu == CPU else torch.device("cuda", gpu)


def tensors(value):
    if isinstance(value, Tensor):
        return [] if value.is_meta else [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for each in value for tensor in tensors(each)] if isinstance(value, list | tuple) else []


def note_wait(what):
    frame = sys._getframe()
    while frame and (frame.f_code.co_filename == __file__ or "-packages" in frame.f_code.co_filename):
        frame = frame.f_back
    if frame:
        waits[f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} {what}"] += 1


class Pretence(TorchFunctionMode):
    """Sees every call of torch in its thread."""

    process = None  # the one that has "initialised CUDA"

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        given = tensors([args, kwargs])
        if name in ("__get__", "__set__") and given:
            return attribute(function, name, args)
        is_collective = getattr(function, "__module__", "") == dist.all_reduce.__module__
        if name == "_parse_to" or function is torch.device or is_collective:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda") and given and given[0] is args[0]:
            return moved(name, args[0], args[1:], kwargs)
        gpus = {place(each) for each in given} - {CPU}
        if gpus:
            refuse_on_gpu(name, args)
        if name == "pin_memory":
            return put(args[0].clone(), CPU)
        if name == "get_device":
            return place(args[0])
        if name in ("matmul", "__matmul__", "mm", "addmm", "linear") and all(
            each.dtype == torch.bfloat16 for each in given
        ):
            function = summing_in_float32(function)
        return computed(KERNELS.get(name, function), name, args, kwargs, place_of_result(name, args, given, gpus))


def summing_in_float32(product):
    """As a GPU does. A processor without bfloat16 would take minutes over Muon's products."""
    return lambda *factors, **options: product(*(each.float() for each in factors), **options).bfloat16()


def refuse_on_gpu(name, args):
    if os.getpid() != Pretence.process:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    if name == "pin_memory":
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    if name in ("numpy", "__array__"):
        raise TypeError("can't convert cuda device type tensor to numpy. Use Tensor.cpu() first.")
    if name.startswith("_fused"):  # CUDA's kernels take no other layout
        for row in zip(*(each for each in args if isinstance(each, list) and each and each[0].ndim)):
            layouts = {tuple(step for step, size in zip(each.stride(), each.shape) if size > 1) for each in row}
            if len(layouts) > 1:
                raise RuntimeError("params, grads and moments must have same dtype, device, and layout")


def place_of_result(name, args, given, gpus):
    if not gpus:
        return CPU
    if name in READS:
        note_wait(name)
    if name in ("__getitem__", "__setitem__"):  # indices may lie on the CPU
        indices = tensors(args[1])
        if place(args[0]) == CPU and any(place(each) != CPU and each.ndim for each in indices):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        if any(each.dtype == torch.bool or place(each) == CPU and each.ndim for each in indices):
            note_wait("index")
        return place(args[0])
    if name in MAY_MIX:
        return place(given[0])
    joins = name in ("stack", "cat") or name.startswith("_fused")
    strays = [each for each in given if place(each) == CPU and (each.ndim or joins)]
    in_place = name.endswith("_") and not name.endswith("__") or name.startswith("__i")
    if len(gpus) > 1 or strays or in_place and place(given[0]) == CPU:
        found = " and ".join(sorted({str(device_of(place(each))) for each in given}))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {found}!")
    return min(gpus)


def computed(function, name, args, kwargs, there):
    kwargs.pop("pin_memory", None)
    if kwargs.get("device") is not None and (asked := number(kwargs["device"])) is not None:
        if there == CPU != asked and name in ("tensor", "as_tensor"):
            note_wait("blocking upload")
        there = asked
        kwargs["device"] = "cpu"
    draws = there != CPU and any(word in name for word in DRAWS)
    result = drawn(function, args, kwargs, there) if draws else function(*args, **kwargs)
    for each in tensors(result):
        if name in ("as_tensor", "asarray") and there != place(each) and each is result:
            return put(each.clone(), there)
        if not hasattr(storage(each), "gpu"):
            put(each, there)
    return result


def drawn(function, args, kwargs, gpu):
    if kwargs.get("generator") not in (None, *GENERATORS):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    of_cpu = torch.default_generator.get_state()
    torch.default_generator.set_state(GENERATORS[gpu].get_state())
    try:
        return function(*args, **kwargs)
    finally:
        GENERATORS[gpu].set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(of_cpu)


def moved(name, tensor, args, kwargs):
    here = place(tensor)
    copy, dtype, layout = False, None, None
    if name == "to":
        copy = kwargs.pop("copy", False)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        there = here if device is None else number(device)
        if args and isinstance(args[0], Tensor):
            there = place(args[0])
        if there is None or device is not None and device.type == "meta":
            return tensor.to(*args, **kwargs)
    else:
        there = CPU if name == "cpu" else number(next(iter(args), kwargs.get("device")) or "cuda")
        non_blocking = kwargs.get("non_blocking")
    if here != there and not tensor.is_sparse:
        copied["host" if there == CPU else "gpu"] += tensor.nbytes
    if here != there and not non_blocking:
        note_wait("to the host" if there == CPU else "blocking upload")
    options = {"memory_format": layout} if layout else {}
    return put(tensor.to(dtype or tensor.dtype, copy=copy or here != there, **options), there)


def attribute(function, access, args):
    name, tensor = getattr(function.__self__, "__name__", ""), args[0]
    if tensor.is_meta:
        return function(*args)
    gpu = place(tensor)
    if access == "__set__" and name == "grad" and args[1] is not None and place(args[1]) != gpu:
        raise RuntimeError(f"attempting to assign a gradient on {device_of(place(args[1]))} to {device_of(gpu)}")
    if access == "__get__" and name in ("device", "is_cuda", "is_cpu"):
        return {"device": device_of(gpu), "is_cuda": gpu != CPU, "is_cpu": gpu == CPU}[name]
    result = function(*args)
    return put(result, gpu) if name in ("grad", "_grad") and isinstance(result, Tensor) else result
