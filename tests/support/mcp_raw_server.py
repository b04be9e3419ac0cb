"""An MCP server that can send messages that the SDK would reject. As a script, it serves stdio."""

import json
import sys
from pathlib import Path
from typing import Any

ECHO_TOOL = {"name": "echo", "inputSchema": {"type": "object"}}


def build_response(request: dict[str, Any], tool_list: dict[str, Any]) -> str:
    """`tools/call` returns its argument `response`, which is JSON text with `result` or `error`."""
    match request["method"]:
        case "initialize":
            server_info = {"name": "raw", "version": "1"}
            fields = {"result": {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": server_info}}
        case "tools/list":
            fields = {"result": tool_list}
        case "tools/call":
            fields = json.loads(request["params"]["arguments"].get("response", '{"result": {"content": []}}'))
        case _:
            fields = {"error": {"code": -32601, "message": "Method not found"}}
    return json.dumps({"jsonrpc": "2.0", "id": request["id"], **fields})


if __name__ == "__main__":
    print("A log line on stdout", flush=True)
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            print(build_response(request, json.loads(Path(sys.argv[1]).read_text())), flush=True)
