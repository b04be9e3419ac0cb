"""Local Postgres and Redis servers. Each has a data directory, listens on loopback and requires a password."""

import hashlib
import json
import os
import secrets
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import psutil

from errands.errors import ErrandsError
from errands.local.programs import find_program, get_postgres_account, get_server_environment

START_TIMEOUT_SECONDS = 120
STOP_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class _ServerState:
    """The content of state.json in the data directory."""

    password: str = field(default_factory=lambda: secrets.token_hex(24))
    port: int = 0
    pid: int = 0


class Server(ABC):
    """The server of a data directory, whichever process started it. It outlives that process unless it is stopped."""

    program: str
    probe_request: bytes
    ready_response_prefix: bytes
    """The start of the response to `probe_request`, once the server accepts connections."""

    def __init__(self, data_directory: Path) -> None:
        self.data_directory = data_directory.resolve()
        # Appears in the title of every process of the server. A pid alone is unreliable, because pids are reused.
        self._process_tag = "errands-" + hashlib.sha256(bytes(self.data_directory)).hexdigest()[:16]
        self._child: subprocess.Popen[bytes] | None = None

    @property
    @abstractmethod
    def url(self) -> str:
        """Assigned at the first start. It changes only if another process binds the port while the server is down."""

    @property
    def pid(self) -> int:
        return self._state.pid

    def start(self) -> None:
        """Return once the server accepts connections. A running server is not restarted."""
        main_process = self._find_main_process()
        if main_process and self._wait_until_ready(lambda: _is_alive(main_process)):
            return
        self.kill()  # Processes orphaned by a crash would keep the shared memory attached.
        try:
            self.data_directory.mkdir(0o700, parents=True, exist_ok=True)
            self._save_state(replace(self._state, port=_find_free_port(self._state.port)))
            self._child = child = self._launch_process()
        except OSError as error:
            raise ErrandsError(f"{self.program} did not start: {error}") from None
        threading.Thread(target=child.wait, daemon=True).start()  # Reap it even if another process stops it.
        try:
            self._save_state(replace(self._state, pid=child.pid))
            if not self._wait_until_ready(lambda: child.returncode is None):
                raise self._build_error(f"{self.program} did not start")
        except BaseException:
            self.kill()
            raise

    def stop(self) -> None:
        """Shut down cleanly, without waiting for clients to disconnect."""
        if main_process := self._find_main_process():
            with suppress(psutil.NoSuchProcess):
                main_process.send_signal(signal.SIGINT)
                main_process.resume()
            _wait_until(lambda: not _is_alive(main_process), STOP_TIMEOUT_SECONDS)
        self.kill()

    def kill(self) -> None:
        """SIGKILL every process of the server. Each Postgres process leads its own group, so killpg is not enough."""
        if self._child:
            self._child.kill()
            self._child.wait()
        while processes := self._list_processes():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            if not _wait_until(lambda: not any(map(_is_alive, processes)), STOP_TIMEOUT_SECONDS):
                raise self._build_error(f"{self.program} did not exit after SIGKILL")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @abstractmethod
    def _launch_process(self) -> subprocess.Popen[bytes]: ...

    def _spawn_process(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        with open(self.data_directory / "log", "wb", opener=_open_private) as log:
            # A new session does not receive Ctrl-C, so the server's clients can shut down first.
            options |= {"env": get_server_environment(), "start_new_session": True}
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)

    def _wait_until_ready(self, is_alive: Callable[[], bool]) -> bool:
        if not _wait_until(lambda: not is_alive() or self._is_ready(), START_TIMEOUT_SECONDS):
            raise self._build_error(f"{self.program} (pid {self.pid}) was not ready in {START_TIMEOUT_SECONDS} s")
        return is_alive()

    def _is_ready(self) -> bool:
        with suppress(OSError), socket.socket() as connection:
            connection.settimeout(1)
            connection.connect(("127.0.0.1", self._state.port))
            connection.sendall(self.probe_request)
            return connection.recv(1024).startswith(self.ready_response_prefix)
        return False

    def _build_error(self, message: str) -> ErrandsError:
        log = self.data_directory / "log"
        tail = log.read_text(errors="replace").splitlines()[-15:]
        return ErrandsError("\n".join([f"{message}. The last lines of {log}:", *tail]))

    def _list_processes(self) -> list[psutil.Process]:
        processes = []
        for pid in psutil.pids():
            with suppress(psutil.Error):
                title = (process := psutil.Process(pid)).cmdline()
                if self._process_tag in " ".join(title) and self.program in title[0]:
                    processes.append(process)
        return processes

    def _find_main_process(self) -> psutil.Process | None:
        return next((process for process in self._list_processes() if process.pid == self.pid), None)

    @property
    def _state(self) -> _ServerState:
        try:
            return _ServerState(**json.loads((self.data_directory / "state.json").read_bytes()))
        except FileNotFoundError:
            return _ServerState()

    def _save_state(self, state: _ServerState) -> None:
        """Write atomically: this file has the only copy of the password."""
        with open(self.data_directory / "state.new", "w", opener=_open_private) as file:
            print(json.dumps(asdict(state)), file=file, flush=True)
            os.fsync(file)
        os.replace(file.name, self.data_directory / "state.json")


class Postgres(Server):
    program = "postgres"
    probe_request = struct.pack("!ihh32s", 40, 3, 0, b"user\0errands\0database\0postgres\0")
    ready_response_prefix = b"R"  # An authentication request.

    @property
    def url(self) -> str:
        return f"postgresql://errands:{self._state.password}@127.0.0.1:{self._state.port}/postgres"

    def _launch_process(self) -> subprocess.Popen[bytes]:
        cluster_directory = self.data_directory / "data"
        if not cluster_directory.exists():
            self._create_cluster(cluster_directory)
        postgres = find_program("postgres", major=int((cluster_directory / "PG_VERSION").read_text()))
        # Postgres would mistake a zombie or a reused pid for a running server.
        (cluster_directory / "postmaster.pid").unlink(missing_ok=True)
        settings = {
            "cluster_name": self._process_tag,
            "listen_addresses": "127.0.0.1",
            "port": self._state.port,
            "unix_socket_directories": "",
            "max_connections": 200,
            "dynamic_shared_memory_type": "mmap",  # File-backed, so that a crash leaks nothing in /dev/shm.
        }
        flags = [f"--{name}={value}" for name, value in settings.items()]
        with _grant_postgres_access(cluster_directory) as (path, options):
            return self._spawn_process([str(postgres), "-D", path, *flags], cwd="/", **options)

    def _create_cluster(self, cluster_directory: Path) -> None:
        """Run initdb in a staging directory, so that an interruption never leaves a partial cluster."""
        initdb = find_program("initdb")
        for stale_directory in self.data_directory.glob("initdb-*"):
            shutil.rmtree(stale_directory, ignore_errors=True)
        with tempfile.TemporaryDirectory(
            prefix="initdb-", dir=self.data_directory, ignore_cleanup_errors=True
        ) as staging_directory:
            with open(Path(staging_directory, "password"), "w", opener=_open_private) as file:
                file.write(self._state.password)
            with _grant_postgres_access(Path(staging_directory)) as (path, options):
                flags = ["--username=errands", f"--pwfile={path}/password", "--auth=scram-sha-256", "--encoding=UTF8"]
                if self._spawn_process([str(initdb), *flags, f"{path}/data"], cwd="/", **options).wait():
                    raise self._build_error("initdb failed")
            Path(staging_directory, "data").rename(cluster_directory)


class Redis(Server):
    program = "redis-server"
    probe_request = b"PING\r\n"
    ready_response_prefix = b"-NOAUTH"

    @property
    def url(self) -> str:
        return f"redis://:{self._state.password}@127.0.0.1:{self._state.port}/0"

    def _launch_process(self) -> subprocess.Popen[bytes]:
        with open(self.data_directory / "redis.conf", "w", opener=_open_private) as file:
            file.write(f"bind 127.0.0.1\nport {self._state.port}\nrequirepass {self._state.password}\n")
            file.write('save ""\nmaxmemory-policy noeviction\n')
        # Redis keeps only the first word of its command line in its title.
        command = [f"{self.program}:{self._process_tag}", "redis.conf"]
        return self._spawn_process(command, executable=find_program(self.program), cwd=self.data_directory)


@contextmanager
def _grant_postgres_access(directory: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Chown `directory` to the Postgres account. Yield a path that the account can access, and options for Popen."""
    account = get_postgres_account()
    if not account:
        yield str(directory), {}
        return
    if directory.stat().st_uid != account["user"]:  # New, or copied by root.
        for path in [*directory.rglob("*"), directory]:
            os.lchown(path, account["user"], account["group"])
    # The account may lack search permission on a parent, such as /root. An inherited descriptor avoids the path
    # lookup, and needs no capability or namespace, which a container would deny.
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        link = f"/proc/self/fd/{descriptor}"
        yield link if os.path.exists(link) else str(directory), account | {"pass_fds": [descriptor]}
    finally:
        os.close(descriptor)


def _find_free_port(preferred_port: int) -> int:
    """Return `preferred_port` if free, else a port below the ephemeral range, which outgoing connections never use."""
    for candidate in filter(None, [preferred_port, *(20000 + secrets.randbelow(12000) for _ in range(100))]):
        with suppress(OSError), socket.create_server(("127.0.0.1", candidate)):
            return candidate
    raise ErrandsError("no port is free on 127.0.0.1")


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _wait_until(condition: Callable[[], bool], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True
