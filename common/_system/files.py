"""Files that are whole or absent, whenever the process is killed, and locks that die with it."""

import errno
import fcntl
import json
import os
from pathlib import Path
from typing import IO, Any

from common.errors import UserError, warn


def write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(f".partial-{path.name}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        sync(path.parent)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise UserError(f"cannot write {path}: {error.strerror}. Make room, then run the same command again.") from None


def as_json(value: Any) -> bytes:
    return (json.dumps(value, indent=1) + "\n").encode()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def lock(file: IO[Any], wait: bool) -> bool:
    """Whether we now hold the lock. The system releases it when the file closes or the process dies."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        warn(f"the file system of {file.name} has no locks, so a second job there would go unnoticed.")
    return True
