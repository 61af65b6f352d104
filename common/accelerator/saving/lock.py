"""A lock that dies with its process."""

import contextlib
import errno
import fcntl
import itertools
import os
import socket
import sys
import threading
import time
import uuid
import zlib
from pathlib import Path

from ..errors import banner

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
HEARTBEAT_SECONDS = 0.5
SILENT_BEATS = 10  # after which a holder is taken to be dead


class Lock:
    """The system's, and a lease: the holder keeps rewriting the file. Clusters' locks may hold on one machine alone."""

    def __init__(self, path: Path, spans_machines: bool = True) -> None:
        self.path = path
        self.spans_machines = spans_machines
        self.held = contextlib.ExitStack()
        self.is_held = False

    def take(self, deadline: float) -> bool:
        while not (self.is_held or self.try_once()):
            self.release()
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        self.is_held = True
        return True

    def release(self) -> None:
        self.is_held = False
        with contextlib.suppress(OSError):
            self.held.close()

    def try_once(self) -> bool:
        file = self.held.enter_context(self.path.open("a"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            return self.try_lease(has_systems_lock=False)
        self.held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # closing is not enough while a worker has the file too
        return not self.spans_machines or self.try_lease(has_systems_lock=True)

    def try_lease(self, has_systems_lock: bool) -> bool:
        """Only a change tells of a living holder elsewhere, since machines' clocks differ."""
        machine = f"{zlib.crc32(socket.gethostname().encode()):08x}"
        found = self.path.read_text()
        is_known_dead = has_systems_lock and found.startswith(machine)
        if found and not is_known_dead and not self.stays(found, SILENT_BEATS):
            return False
        name = f"{machine} {uuid.uuid4().hex}"
        before = self.path.stat()
        self.path.write_text(name)
        if not (has_systems_lock or self.stays(name, 1)):  # another job came at the same time
            return False
        released = threading.Event()
        heart = threading.Thread(target=self.beat, args=[name, released], daemon=True)
        heart.start()
        self.held.callback(self.give_up, name, before)
        self.held.callback(heart.join)
        self.held.callback(released.set)
        return True

    def give_up(self, name: str, before: os.stat_result) -> None:
        """A command that changes nothing in the folder leaves no trace here either."""
        if self.path.read_text().startswith(name):
            self.path.write_text("")
            os.utime(self.path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def stays(self, text: str, beats: int) -> bool:
        for _ in range(beats):
            time.sleep(HEARTBEAT_SECONDS)
            if self.path.read_text() != text:
                return False
        return True

    def beat(self, name: str, released: threading.Event) -> None:
        for number in itertools.count():
            if released.wait(HEARTBEAT_SECONDS):
                return
            with contextlib.suppress(OSError), self.path.open("r+") as file:
                if (found := file.read()) and not found.startswith(name):
                    print(banner(f"another job took {self.path.parent} while this one stood still."), file=sys.stderr)
                    os._exit(1)
                file.seek(0)
                file.write(f"{name} {number}")
