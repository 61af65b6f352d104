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


def exchange(value: Any) -> list[Any]:
    """Every process's value, by rank."""
    return exchange_with_flags(value, [])[0]


def collectives() -> int:
    """How many this process has begun, the script's own included."""
    world: Any = dist.group.WORLD
    return world._get_sequence_number_for_group() if world else 0  # private: nothing else counts them


def exchange_with_flags(value: Any, flags: list[Tensor]) -> tuple[list[Any], list[list[bool]]]:
    """`flags` are booleans that the device may still be computing. They reach the host with the header."""
    state = PartialState()
    if state.num_processes == 1:
        return [value], [[bool(flag) for flag in flags]]
    device = torch.device(state.device.type)
    file = io.BytesIO()
    outline = Outline(file, device)
    outline.dump(value)

    sizes = torch.tensor([len(flags), file.tell(), outline.block_bytes])
    text = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    flag_bytes = [upload(flag, device).view(1).to(torch.uint8) for flag in flags]
    message = torch.cat([upload(sizes.view(torch.uint8), device), *flag_bytes, upload(text, device)])
    received = all_gather(message[:HEADER_BYTES], HEADER_BYTES).cpu()
    all_sizes = received[:, : sizes.nbytes].clone().view(sizes.dtype).tolist()
    longest = sizes.nbytes + max(flag_count + text_bytes for flag_count, text_bytes, _ in all_sizes)
    if longest > HEADER_BYTES:  # many objects that are no tensors
        received = all_gather(message, longest).cpu()

    block = torch.zeros(max(block_bytes for *_, block_bytes in all_sizes), dtype=torch.uint8, device=device)
    for start, piece in outline.pieces:
        block[start : start + piece.nbytes].view(piece.dtype).copy_(piece)
    blocks = all_gather(block, len(block)) if len(block) else [block] * state.num_processes

    values = []
    all_flags = []
    for row, (flag_count, _, _), theirs in zip(received[:, sizes.nbytes :], all_sizes, blocks):
        all_flags.append(row[:flag_count].bool().tolist())
        values.append(Filler(row[flag_count:].numpy().tobytes(), theirs).load())
    return values, all_flags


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
