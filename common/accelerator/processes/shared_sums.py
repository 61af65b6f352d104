"""Sums of small tensors between one machine's CPU processes, through shared memory. gloo would send them over TCP.

Each process writes into a slot of its own, all meet, and the slots are added in the order of the ranks. Two sets of
slots take turns, so nobody overwrites what another still reads. The memory and the sockets have no name in any file
system, so a kill leaves nothing behind. Meeting over sockets wastes no core, and tells at once that a peer has died.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import socket
import struct
import sys
import uuid

import torch
import torch.distributed as dist
from torch import Tensor

from .exchange import exchange
from .watch import watch

SLOT_BYTES = 2**21  # so that it stays in the processor's cache
LARGEST_BYTES = 2**24  # a larger sum is left to gloo, which runs beside the backward pass
BUCKET_MB = 2  # for DDP, whose usual buckets would all be larger
SET_UP_SECONDS = 10


class SharedSums:
    def __init__(self, memory: int, peers: list[socket.socket]) -> None:
        """Process 0 has a socket to each of the others, and they have one to it."""
        self.rank = dist.get_rank()
        self.processes = dist.get_world_size()
        self.peers = peers
        whole = torch.frombuffer(mmap.mmap(memory, 0), dtype=torch.uint8)
        self.sets = whole.view(2, self.processes, SLOT_BYTES)
        self.turn = 0
        self.slots = functools.lru_cache(1024)(self.find_slots)
        for peer in peers:
            peer.settimeout(min(watch.timeout, 10**6))
        os.register_at_fork(after_in_child=self.close)  # or a loader's worker would keep a dead process's end open

    def close(self) -> None:
        for peer in self.peers:
            peer.close()

    def find_slots(self, turn: int, dtype: torch.dtype, length: int) -> tuple[Tensor, ...]:
        return self.sets[turn].view(dtype)[:, :length].unbind()

    def sum_(self, tensor: Tensor) -> None:
        """In place, for a flat tensor."""
        if tensor.nbytes <= SLOT_BYTES:
            return self.sum_piece(tensor)
        for piece in tensor.split(SLOT_BYTES // tensor.itemsize):
            self.sum_piece(piece)

    def sum_piece(self, tensor: Tensor) -> None:
        self.turn = 1 - self.turn
        slots = self.slots(self.turn, tensor.dtype, len(tensor))
        slots[self.rank].copy_(tensor)
        self.meet(tensor.nbytes)
        if self.processes == 2:
            tensor.add_(slots[1 - self.rank])  # two terms round alike in either order
            return
        # Each adds up one part for all, or the work would grow with the square of the processes.
        total, *others = (slot.tensor_split(self.processes)[self.rank] for slot in slots)
        for part in others:
            total += part
        self.meet(tensor.nbytes)
        tensor.copy_(slots[0])

    def meet(self, size: int) -> None:
        """Process 0 lets each of the others go on once it has heard from all the rest."""
        message = size.to_bytes(4)
        *earlier, last = self.peers
        try:
            answers = [peer.recv(len(message)) for peer in earlier]
            last.send(message, socket.MSG_NOSIGNAL)
            answers.append(last.recv(len(message)))
            if answers.count(message) < len(answers):
                raise ConnectionError("a process has gone, or is summing another tensor")
            for peer in earlier:
                peer.send(message, socket.MSG_NOSIGNAL)
        except OSError as error:
            self.close()  # so that the others learn of it too
            raise dist.DistNetworkError(f"a sum through shared memory failed: {error}") from None


def may_share_memory() -> bool:
    is_one_machine = dist.is_initialized() and os.environ.get("LOCAL_WORLD_SIZE") == str(dist.get_world_size())
    return is_one_machine and sys.platform == "linux"


@functools.cache
def shared_sums(group: dist.ProcessGroup) -> SharedSums | None:
    """Every process calls it. None, on all of them, unless they can all share memory."""
    if not all(exchange(may_share_memory())):
        return None
    sums = None
    with contextlib.ExitStack() as stack:
        listener = address = None
        with contextlib.suppress(OSError):
            if group.rank() == 0:
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(f"\0{uuid.uuid4().hex}")
                listener.listen(group.size())
                address = listener.getsockname()
        address = exchange(address)[0]
        with contextlib.suppress(OSError, AttributeError):  # an old C library lacks memfd_create
            if address:
                sums = host(listener, group.size()) if listener else join(address)
    if all(exchange(sums is not None)):
        return sums
    if sums:
        sums.close()
    return None


def host(listener: socket.socket, processes: int) -> SharedSums:
    listener.settimeout(SET_UP_SECONDS)
    with open(nameless_file(), "rb") as memory:
        os.ftruncate(memory.fileno(), 2 * processes * SLOT_BYTES)
        peers: list[socket.socket] = []
        while len(peers) < processes - 1:
            peer, _ = listener.accept()
            if is_same_user(peer):  # anyone can see the address
                socket.send_fds(peer, [b"1"], [memory.fileno()])
                peers.append(peer)
            else:
                peer.close()
        return SharedSums(memory.fileno(), peers)


def nameless_file() -> int:
    """From the C library, since conda's Python has no os.memfd_create."""
    close_on_exec = 1
    descriptor = ctypes.CDLL(None).memfd_create(b"sums", close_on_exec)
    if descriptor < 0:
        raise OSError("memfd_create has failed")
    return descriptor


def join(address: bytes) -> SharedSums:
    peer = socket.socket(socket.AF_UNIX)
    peer.settimeout(SET_UP_SECONDS)
    peer.connect(address)
    _, descriptors, _, _ = socket.recv_fds(peer, 1, 1)
    if not (descriptors and is_same_user(peer)):
        raise ConnectionError("process 0 has sent no memory")
    with open(descriptors[0], "rb") as memory:
        return SharedSums(memory.fileno(), [peer])


def is_same_user(peer: socket.socket) -> bool:
    credentials = struct.Struct("iII")
    _, user, _ = credentials.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))
    return user == os.geteuid()
