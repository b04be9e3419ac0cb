"""Reference counting of the Postgres and Redis that all processes with the same data directory share.

Each client process holds a shared lock on `users.lock`; `door.lock` serializes startup and shutdown. The first client
starts the servers and the last stops them. If a client is killed, its detached cleanup process does the shutdown check.
"""

import fcntl
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from errands.errors import ErrandsError
from errands.local.locks import lock_file
from errands.local.servers import Postgres, Redis


@dataclass(frozen=True)
class StoreUrls:
    database_url: str
    redis_url: str


@contextmanager
def open_local_stores(data_directory: Path) -> Iterator[StoreUrls]:
    data_directory = data_directory.resolve()
    try:
        data_directory.mkdir(0o700, parents=True, exist_ok=True)
        (data_directory / "users.lock").touch(0o600)
        (data_directory / "door.lock").touch(0o600)
    except OSError as error:
        raise ErrandsError(
            f"the local servers cannot use the data directory {data_directory}: {error.strerror}"
        ) from None
    postgres, redis = _build_servers(data_directory)
    with _spawn_cleanup_process(data_directory) as cleanup_process:
        try:
            with ExitStack() as usage_lock:
                with lock_file(data_directory / "door.lock"):
                    usage_lock.enter_context(lock_file(data_directory / "users.lock", fcntl.LOCK_SH))
                    postgres.start()
                    redis.start()
                yield StoreUrls(postgres.url, redis.url)
        finally:
            _stop_if_unused(data_directory, postgres, redis)
            cleanup_process.kill()


def _build_servers(data_directory: Path) -> tuple[Postgres, Redis]:
    return Postgres(data_directory / "postgres"), Redis(data_directory / "redis")


def _spawn_cleanup_process(data_directory: Path) -> subprocess.Popen[bytes]:
    """A shell waits for EOF on stdin, so that a second interpreter starts only if this process is killed."""
    cleanup_command = [sys.executable, "-Pm", "errands.local.supervisor", str(data_directory)]
    return subprocess.Popen(
        ["/bin/sh", "-c", 'read -r _; exec "$@"', "errands-cleanup", *cleanup_command],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _stop_if_unused(data_directory: Path, postgres: Postgres, redis: Redis) -> None:
    with suppress(BlockingIOError), ExitStack() as locks:
        with suppress(FileNotFoundError):  # Stop the servers even if the data directory was deleted.
            locks.enter_context(lock_file(data_directory / "door.lock"))
            locks.enter_context(lock_file(data_directory / "users.lock", fcntl.LOCK_EX | fcntl.LOCK_NB))
        redis.stop()
        postgres.stop()


if __name__ == "__main__":
    _stop_if_unused(Path(sys.argv[1]), *_build_servers(Path(sys.argv[1])))
