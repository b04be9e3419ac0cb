"""Inter-process file locks. The kernel releases a lock when its process exits, so none is ever stale."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def lock_file(path: Path, mode: int = fcntl.LOCK_EX) -> Iterator[int]:
    """`path` must exist: creating it here would race with the deletion of its directory."""
    descriptor = os.open(path, os.O_RDWR)
    try:
        fcntl.flock(descriptor, mode)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing alone would leave the lock with any forked child.
        os.close(descriptor)
