import os
import tempfile
from pathlib import Path

import pytest

from errands.local.servers import Postgres
from support.local_server_helpers import fetch_value


@pytest.fixture
def public_directory():
    """A directory that other accounts can access, unlike tmp_path."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name).resolve()


@pytest.fixture(scope="module")
def cluster_template(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("cluster")) as server:
        fetch_value(server.url, "create table notes (note text)")
    return server.data_directory
