import json

import pytest
from mcp import Client
from mcp.server import MCPServer

from errands.tools.mcp.results import convert_result

ORDER = {"id": 1, "paid": True, "total": 2.0}
LONG_TEXT = "line\n" * 20


def convert_texts(texts, structured):
    return convert_result(
        {"content": [{"type": "text", "text": text} for text in texts], "structuredContent": structured}
    )


@pytest.mark.parametrize(
    ("texts", "structured"),
    [
        (['{\n  "total": 2,\n  "paid": true,\n  "id": 1\n}'], ORDER),
        (["Found it.", json.dumps(ORDER)], ORDER),
        ([f"Found it.\n```json\n{json.dumps(ORDER, indent=2)}\n```"], ORDER),
        ([f"Order: {json.dumps(ORDER)}"], ORDER),
        ([json.dumps({"data": ORDER})], ORDER),
        ([json.dumps([ORDER])], {"orders": [ORDER]}),
        (["text"], {"content": "text"}),
        (["a", "b"], {"content": "a\nb"}),
        (["42"], {"result": "42"}),
        (["2 orders", json.dumps(ORDER), "x"], {"result": [ORDER, "x"]}),
    ],
)
def test_repeated_data_occurs_once(texts, structured):
    assert convert_texts(texts, structured) == "\n".join(texts)


@pytest.mark.parametrize(
    ("texts", "structured"),
    [
        (["Found it."], ORDER),
        (['{"id": 1}'], ORDER),
        (['{"paid": 1}'], {"paid": True}),
        (['{"refunded": 5}'], {"charged": 5}),
        (["15 orders"], {"count": 5}),
        (["ok"], {"status": "ok", "id": 7}),
        (["a", "b"], {"result": ["a", "b", "c"]}),
        (["a", "b"], {"result": ["b", "a"]}),
        (["a"], {"result": ["a", "a"]}),
        ([], {"result": []}),
        ([], {"result": None}),
    ],
)
def test_other_structured_data_is_kept(texts, structured):
    assert convert_texts(texts, structured) == "\n".join([*texts, json.dumps(structured, separators=(",", ":"))])


def test_partly_repeated_data_keeps_its_other_fields():
    result = convert_texts([LONG_TEXT], {"file": {"text": LONG_TEXT, "line_count": 20}})
    assert result == LONG_TEXT + '\n{"file":{"text":"[same as above]","line_count":20}}'


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_list_from_the_python_sdk_occurs_once():
    server = MCPServer("orders")

    @server.tool()
    def list_orders() -> list[dict[str, int]]:
        return [{"id": 1}, {"id": 2}]

    async with Client(server) as client:
        result = (await client.call_tool("list_orders")).model_dump(by_alias=True, exclude_none=True)
    assert result["structuredContent"]
    assert [json.loads(line) for line in convert_result(result).splitlines()] == [{"id": 1}, {"id": 2}]


def test_a_text_blob_reaches_the_model_as_text():
    resource = {"uri": "file:///orders.csv", "mimeType": "text/csv", "blob": "YSxi"}
    assert convert_result({"content": [{"type": "resource", "resource": resource}]}) == "a,b"
