"""An all-gather of any value, in which tensors travel as tensors and the host waits for the device only once.

The value is pickled without its tensors, and that outline goes first, in a header of a fixed size. Reading the headers
is the one wait. The tensors follow in one block, and arrive where they lay.
"""

import io
import math
import pickle
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

HEADER_BYTES = 2048
ALIGNMENT = 16  # a view as another type must begin at a multiple of its size


class Outline(pickle.Pickler):
    """Takes the tensors on `device` out, and leaves a note of where each lies in the block."""

    def __init__(self, file: io.BytesIO, device: torch.device) -> None:
        super().__init__(file)
        self.device = device
        self.pieces: list[tuple[int, Tensor]] = []
        self.block_bytes = 0

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.device.type != self.device.type or value.layout != torch.strided:
            return None
        start = self.block_bytes
        self.pieces.append((start, value.detach().contiguous().view(-1).as_strided([value.numel()], [1])))
        self.block_bytes += ALIGNMENT * math.ceil(value.nbytes / ALIGNMENT)
        return start, value.dtype, tuple(value.shape)


class Filler(pickle.Unpickler):
    def __init__(self, outline: bytes, block: Tensor) -> None:
        super().__init__(io.BytesIO(outline))
        self.block = block

    def persistent_load(self, note: Any) -> Tensor:
        start, dtype, shape = note
        return self.block[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def collectives() -> int:
    """How many this process has begun, the script's own included."""
    world: Any = dist.group.WORLD
    return world._get_sequence_number_for_group() if world else 0  # private: nothing else counts them


def exchange(value: Any) -> list[Any]:
    """Every process's value, by rank."""
    state = PartialState()
    if state.num_processes == 1:
        return [value]
    device = torch.device(state.device.type)
    file = io.BytesIO()
    outline = Outline(file, device)
    outline.dump(value)

    sizes = torch.tensor([file.tell(), outline.block_bytes])
    text = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    message = upload(torch.cat([sizes.view(torch.uint8), text]), device)
    received = all_gather(message[:HEADER_BYTES], HEADER_BYTES).cpu()
    text_bytes, block_bytes = received[:, : sizes.nbytes].clone().view(sizes.dtype).amax(0).tolist()
    if sizes.nbytes + text_bytes > HEADER_BYTES:  # many objects that are no tensors
        received = all_gather(message, sizes.nbytes + text_bytes).cpu()

    block = torch.zeros(block_bytes, dtype=torch.uint8, device=device)
    for start, piece in outline.pieces:
        block[start : start + piece.nbytes].view(piece.dtype).copy_(piece)
    blocks = all_gather(block, block_bytes) if block_bytes else [block] * state.num_processes
    outlines = received[:, sizes.nbytes :].numpy()
    return [Filler(each.tobytes(), theirs).load() for each, theirs in zip(outlines, blocks)]


def all_gather(ours: Tensor, length: int) -> Tensor:
    padded = torch.nn.functional.pad(ours, (0, length - len(ours)))
    rows = ours.new_empty(dist.get_world_size(), length)
    dist.all_gather(list(rows), padded)
    return rows


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Without making the host wait."""
    if tensor.device.type == device.type:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)
