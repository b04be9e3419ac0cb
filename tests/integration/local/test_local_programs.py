"""Finding and installing the Postgres and Redis executables."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from errands.errors import ErrandsError
from errands.local import programs
from errands.local.programs import find_program
from errands.local.servers import Postgres
from support.local_server_helpers import write_script


def create_fake_postgres(directory, version):
    for name in ("postgres", "initdb", "pg_dump"):
        write_script(directory / name, f"echo '{name} (PostgreSQL) {version}'")
    return directory


def test_find_program_selects_executable_postgres_of_supported_version(public_directory, monkeypatch):
    old, unexecutable, supported, newer = (
        create_fake_postgres(public_directory / name, name) for name in ("13.9", "17.1", "15.2", "16.0")
    )
    (unexecutable / "postgres").chmod(0o700 if os.geteuid() == 0 else 0o600)
    (links := public_directory / "links").mkdir()
    (links / "postgres").symlink_to(supported / "postgres")
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, [old, unexecutable, links, newer])))
    assert find_program("pg_dump") == supported / "pg_dump"
    assert find_program("postgres", major=16) == newer / "postgres"


def test_redis_symlink_is_not_resolved(tmp_path, monkeypatch):
    (tmp_path / "redis-server").symlink_to(write_script(tmp_path / "redis-check-rdb", ""))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_program("redis-server") == tmp_path / "redis-server"


@pytest.fixture
def set_installer(tmp_path, monkeypatch):
    """Empty PATH and the cache, and replace the installer with a shell script that receives the spec and prefix."""

    def set_installer_script(body):
        monkeypatch.setattr(
            sys, "executable", str(write_script(tmp_path / "installer", f"PATH={os.defpath}; shift 2; {body}"))
        )

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(programs, "_get_cache_directory", lambda: tmp_path / "cache")
    return set_installer_script


def test_concurrent_lookups_install_once(set_installer, tmp_path, capfd):
    set_installer(f'mkdir "$2"; echo "$1" >> {tmp_path}/installs')
    with ThreadPoolExecutor() as threads:
        paths = set(threads.map(find_program, ["redis-server"] * 4))
    assert paths == {tmp_path / "cache/redis-server/bin/redis-server"}
    assert (tmp_path / "installs").read_text() == "redis-server\n"
    out, err = capfd.readouterr()
    assert (out, err.count("Installing redis-server")) == ("", 1)


def test_interrupted_install_restarts_from_empty_prefix(set_installer):
    set_installer('mkdir "$2"; touch "$2/partial"; kill -9 $$')
    with pytest.raises(ErrandsError, match="could not be installed"):
        find_program("postgres")
    set_installer('mkdir "$2"')
    assert not (find_program("postgres").parents[1] / "partial").exists()


def test_existing_cluster_requires_its_major_version(set_installer, tmp_path):
    set_installer('echo "no package matches $1"; exit 1')
    (tmp_path / "data").mkdir()
    (tmp_path / "data/PG_VERSION").write_text("14\n")
    with pytest.raises(ErrandsError, match=r"postgresql-14 is not on PATH.*no package matches postgresql 14\.\*"):
        Postgres(tmp_path).start()
