"""Lookup of the Postgres and Redis executables: on PATH, or else installed once into the user's cache directory."""

import os
import pwd
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import platformdirs

from errands.errors import ErrandsError
from errands.local.locks import lock_file

MIN_POSTGRES_VERSION = 14
DEFAULT_POSTGRES_VERSION = 18


def find_program(name: str, major: int | None = None) -> Path:
    """Return the path of a Redis or Postgres executable. `major` requires exactly that Postgres major version."""
    if name.startswith("redis-"):
        # Do not resolve symlinks: Debian's redis-server links to a multi-call binary that dispatches on argv[0].
        path = shutil.which(name)
        return Path(path).absolute() if path else _ensure_installed("redis-server", "redis-server") / name
    for entry in os.get_exec_path():
        bin_directory = Path(os.path.realpath(Path(entry, "postgres"))).parent
        if all(os.path.isfile(bin_directory / program) for program in ("postgres", "initdb", name)):
            version = _get_major_version(bin_directory / "postgres")
            if version >= MIN_POSTGRES_VERSION and major in (None, version):
                return bin_directory / name
    major = major or DEFAULT_POSTGRES_VERSION
    return _ensure_installed(f"postgresql-{major}", f"postgresql {major}.*") / name


def get_server_environment() -> dict[str, str]:
    """Return a minimal environment, without the caller's secrets and PG* variables."""
    inherited = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    return inherited | {"LC_ALL": "C", "TZ": "UTC"}


def get_postgres_account() -> dict[str, Any]:
    """Return the `subprocess` arguments that drop root privileges, because Postgres refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    # With a gid other than nobody's, that account's other processes cannot inspect the server through /proc.
    return {"user": pwd.getpwnam("nobody").pw_uid, "group": 65533, "extra_groups": []}


def _get_major_version(postgres: Path) -> int:
    """Return 0 if the Postgres account cannot execute `postgres`."""
    try:
        result = subprocess.run(
            [postgres, "-V"], capture_output=True, cwd="/", env=get_server_environment(), **get_postgres_account()
        )
    except OSError:
        return 0
    version = re.search(rb"\(PostgreSQL\) (\d+)", result.stdout)
    return int(version[1]) if version else 0


def _get_cache_directory() -> Path:
    # The unprivileged Postgres account cannot access root's home directory.
    return (platformdirs.site_cache_path if os.geteuid() == 0 else platformdirs.user_cache_path)("errands")


def _ensure_installed(name: str, spec: str) -> Path:
    prefix = _get_cache_directory() / name
    # A conda prefix embeds its own path, so it cannot be staged elsewhere and renamed atomically.
    marker_file = prefix / ".installed"
    if marker_file.exists():
        return prefix / "bin"
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        prefix.parent.chmod(0o755)
        prefix.with_suffix(".lock").touch(0o600)
        with lock_file(prefix.with_suffix(".lock")) as lock:
            if not marker_file.exists():
                print(f"Installing {name} from conda-forge into {prefix}, once...", file=sys.stderr, flush=True)
                shutil.rmtree(prefix, ignore_errors=True)
                # The installer inherits the lock, because it keeps running if this process is killed.
                command = [sys.executable, "-Pm", "errands.local.install", spec, str(prefix)]
                result = subprocess.run(command, stdout=subprocess.PIPE, text=True, pass_fds=[lock], umask=0o022)
                if result.returncode:
                    raise OSError(result.stdout.strip() or f"the installer exited with status {result.returncode}")
                marker_file.touch()
    except OSError as error:
        raise ErrandsError(
            f"{name} is not on PATH and could not be installed from conda-forge: {error}\n"
            "Install it yourself, or set ERRANDS_DATABASE_URL and ERRANDS_REDIS_URL."
        ) from None
    return prefix / "bin"
