"""Discovery of the running `errands dev` for the current config file."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from errands.config.settings import Settings
from errands.errors import ErrandsError
from errands.local.locks import lock_file


class DevAddress(NamedTuple):
    url: str
    key: str


@contextmanager
def acquire_dev_lock() -> Iterator[None]:
    """Allow one `errands dev` per config. `find` locks dev.json instead, so a lookup never causes a false conflict."""
    file = Settings().data_directory / "dev.lock"
    file.touch(0o600)
    with ExitStack() as exit_stack:
        try:
            exit_stack.enter_context(lock_file(file, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            location = f", at {address.url}" if (address := find_dev_address()) else ""
            raise ErrandsError(f"`errands dev` is already running for this config{location}") from None
        yield


@contextmanager
def publish_address(address: DevAddress) -> Iterator[None]:
    """Write dev.json, which is valid only while locked: after a crash, another process may reuse the port."""
    temporary_file = Settings().data_directory / "dev.new"
    temporary_file.touch(0o600)
    temporary_file.write_text(json.dumps(address._asdict()))
    with lock_file(temporary_file):
        temporary_file.replace(temporary_file.with_suffix(".json"))
        yield


def find_dev_address() -> DevAddress | None:
    file = Settings().data_directory / "dev.json"
    try:
        with lock_file(file, fcntl.LOCK_SH | fcntl.LOCK_NB):
            return None
    except BlockingIOError:
        return DevAddress(**json.loads(file.read_bytes()))
    except OSError:
        return None
