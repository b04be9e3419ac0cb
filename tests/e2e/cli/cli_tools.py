import os
import subprocess
import sys
from pathlib import Path

from errands import UnknownOutcome, tool


@tool(idempotent=True)
def echo(text: str) -> str:
    """Return `text`, and write to stdout."""
    print("printed by a tool")
    return text


@tool(approval=True)
def pay(to: str) -> str:
    """Pay the recipient `to`."""
    return f"paid {to}"


@tool(idempotent=True)
def wait_for_child(marker_file: str) -> None:
    """Wait for a child process that creates `marker_file` and then sleeps."""
    program = "import sys, time; open(sys.argv[1], 'w').close(); time.sleep(600)"
    subprocess.run([sys.executable, "-c", program, marker_file])


@tool
def block_while_file_exists(marker_file: str) -> str:
    """Create `marker_file`, and block until it is deleted."""
    Path(marker_file).touch()
    program = "import os, sys, time\nwhile os.path.exists(sys.argv[1]): time.sleep(0.05)"
    subprocess.run([sys.executable, "-c", program, marker_file])
    return "unblocked"


@tool
def kill_worker() -> None:
    """Kill the worker."""
    os._exit(3)


@tool
def raise_unknown_outcome() -> None:
    """Report an unknown outcome."""
    raise UnknownOutcome("the connection was lost")
