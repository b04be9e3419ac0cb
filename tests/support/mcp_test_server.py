"""An MCP server with edge-case tools, one per page. Serves HTTP if given a port, otherwise stdio."""

import asyncio
import base64
import os
import sys

import mcp_types as types
import uvicorn
from mcp import MCPError
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from starlette.responses import Response

ONE_PIXEL_PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="

TOOL_NAMES = ["pid", "env", "a.b", "a_b", "x" * 100, "mixed", "structured", "fail", "reject", "hang", "die", "resume"]
ANNOTATIONS = types.ToolAnnotations(read_only_hint=True, idempotent_hint=True)
TOOLS = [types.Tool(name=name, input_schema={"type": "object"}, annotations=ANNOTATIONS) for name in TOOL_NAMES]
TOOLS += [
    types.Tool(name="either", input_schema={"type": "object", "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}),
    types.Tool(
        name="routed",
        input_schema={"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}},
    ),
    types.Tool(name="broken", input_schema={"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}}),
]


async def list_tools(context, params):
    page = int(params.cursor) if params and params.cursor else 0
    return types.ListToolsResult(tools=[TOOLS[page]], next_cursor=str(page + 1) if TOOLS[page + 1 :] else None)


def build_text_result(value, **fields):
    return types.CallToolResult(content=[types.TextContent(text=str(value))], **fields)


async def call_tool(context, params):
    match params.name:
        case "pid":
            return build_text_result(os.getpid())
        case "env":
            return build_text_result(" ".join([os.getcwd(), *os.environ]))
        case "mixed":
            return types.CallToolResult(
                content=[
                    types.ImageContent(data=ONE_PIXEL_PNG, mime_type="image/png"),
                    types.ImageContent(data=base64.b64encode(b"<svg/>").decode(), mime_type="image/svg+xml"),
                    types.AudioContent(data="", mime_type="audio/wav"),
                    types.TextContent(text="a" * 2_000_000),
                ],
                structured_content={"n": 1},
            )
        case "structured":
            return build_text_result('{"n": 1}', structured_content={"n": 1})
        case "fail":
            return build_text_result("no such order", is_error=True)
        case "reject":
            raise MCPError(types.INVALID_PARAMS, "out of stock")
        case "resume" if params.request_state:
            raise MCPError(types.INVALID_PARAMS, "state expired")
        case "resume":
            return types.InputRequiredResult(request_state="started")
        case "hang":
            await asyncio.sleep(60)
        case "die":
            print("fatal error", file=sys.stderr, flush=True)
            os._exit(1)
    return build_text_result(params.name)


server = Server("edge-cases", on_list_tools=list_tools, on_call_tool=call_tool)


async def serve_stdio():
    async with stdio_server() as (read_stream, write_stream):
        await server.run(read_stream, write_stream, server.create_initialization_options())


def serve_http(port, with_sessions):
    app = server.streamable_http_app()

    async def check_authorization(scope, receive, send):
        headers = dict(scope.get("headers", []))
        if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer test-token":
            return await Response(status_code=401)(scope, receive, send)
        if with_sessions and headers.get(b"mcp-method") == b"server/discover":  # Emulates an older protocol.
            return await Response(status_code=400)(scope, receive, send)
        return await app(scope, receive, send)

    uvicorn.run(check_authorization, host="127.0.0.1", port=port, log_level="error")


if __name__ == "__main__":
    serve_http(int(sys.argv[1]), "sessions" in sys.argv) if sys.argv[1:] else asyncio.run(serve_stdio())
