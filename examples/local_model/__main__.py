"""Usage: python examples/local_model COMMAND [ARGUMENTS]

Run a command with ANTHROPIC_BASE_URL pointing at SmolLM3-3B on llama.cpp. The server exits with the command."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import cache

LOG_FILE = cache.CACHE_DIRECTORY / "server.log"
TEMPLATE_FILE = Path(__file__).with_name("template.jinja")
# Kills the server's process group when its stdin closes, which happens even after `kill -9` of the command.
KILL_ON_EOF_SCRIPT = 'exec 3<&0; (read -r _ <&3; kill -9 0) & exec "$@"'


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def start_server(port: int, api_key: str) -> subprocess.Popen[bytes]:
    command = [
        cache.LLAMA_PREFIX / "bin" / "llama-server",
        "--model",
        cache.MODEL_FILE,
        "--chat-template-file",
        TEMPLATE_FILE,
    ]
    flags = f"--host 127.0.0.1 --port {port} -c 4096 -np 1 --temp 0 --jinja --no-ui --offline".split()
    read_fd, write_fd = os.pipe()
    os.set_inheritable(write_fd, True)  # Keep it open across the exec of the command.
    with LOG_FILE.open("wb") as log:
        return subprocess.Popen(
            ["sh", "-c", KILL_ON_EOF_SCRIPT, "sh", *command, *flags],
            stdin=read_fd,
            stdout=log,
            stderr=log,
            env=os.environ | {"LLAMA_API_KEY": api_key},
            start_new_session=True,
        )


def wait_until_ready(server: subprocess.Popen[bytes], url: str) -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 300
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), opener.open(f"{url}/health", timeout=5):
            return
        time.sleep(0.2)
    sys.exit(f"llama-server did not start: see {LOG_FILE}")


def main(command: list[str]) -> None:
    try:
        cache.install_missing()
    except Exception as error:  # The downloaders' exceptions share no base class.
        sys.exit(f"Could not install the local model: {error}\nTry again, or set ANTHROPIC_API_KEY to use Claude.")
    print("Starting SmolLM3-3B on llama.cpp. Set ANTHROPIC_API_KEY to use Claude instead.", file=sys.stderr)
    port, api_key = find_free_port(), secrets.token_hex()
    url = f"http://127.0.0.1:{port}"
    server = start_server(port, api_key)
    wait_until_ready(server, url)
    os.execvpe(command[0], command, os.environ | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": api_key})


if __name__ == "__main__":
    # A KeyboardInterrupt would wait for the download threads to finish.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    main(sys.argv[1:] or sys.exit(__doc__))
