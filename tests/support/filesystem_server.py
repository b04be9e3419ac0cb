"""The MCP project's filesystem server. A test module imports the fixture `filesystem_server_command`."""

import subprocess

import pytest

from support.external_programs import require_program

PACKAGE = "@modelcontextprotocol/server-filesystem"
VERSION = "2026.8.31"


@pytest.fixture(scope="session")
def filesystem_server_command(tmp_path_factory):
    """The path of the server's executable, whose arguments are the directories that it may access."""
    directory = tmp_path_factory.mktemp("filesystem_server")
    options = ["--prefix", directory, "--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock"]
    subprocess.run([require_program("npm"), "install", *options, f"{PACKAGE}@{VERSION}"], check=True)
    return str(directory / "node_modules" / ".bin" / "mcp-server-filesystem")
