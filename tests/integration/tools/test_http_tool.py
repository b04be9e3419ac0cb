import asyncio
import gzip
import posixpath
import random
from contextlib import suppress
from urllib.parse import unquote

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from pydantic import ValidationError

from errands.errors import ConfigError, ToolError, UnknownOutcome
from errands.observability.secrets import mask_secrets
from errands.testing.process import allocate_port
from errands.toolkit.attachment import Attachment
from errands.toolkit.definitions import Call
from errands.tools.http.endpoint import EndpointTemplate
from errands.tools.http.toolset import Http, TransientHttpError
from support.toolset_harness import ASYNC_MARKS, build_toolset, call_tool, open_toolset

pytestmark = ASYNC_MARKS


@pytest.fixture
async def api():
    async def handle_request(request):
        server.requests.append((request, await request.read()))
        match request.path.rpartition("/")[2]:
            case "redirect":
                return web.Response(status=307, headers={"Location": request.query.get("to", request.path)})
            case "status":
                return web.Response(status=int(request.query["code"]), body=b"detail", headers=request.query)
            case "drop":
                request.transport.abort()
            case "endless" | "slow" as mode:
                response = web.StreamResponse()
                await response.prepare(request)
                while True:
                    await response.write(b"a" * (10_000 if mode == "endless" else 1))
                    await asyncio.sleep(0.01)
            case "bomb":
                return web.Response(body=gzip.compress(b"a" * 20_000_000), headers={"Content-Encoding": "gzip"})
            case "image":
                return web.Response(body=b"\x89PNG...")
        return web.Response(text="success", headers={"Set-Cookie": "session=1"})

    async with RawTestServer(handle_request) as server:
        server.requests, server.origin = [], f"http://127.0.0.1:{server.port}"
        server.base_url = f"{server.origin}/v1"
        yield server


async def test_get_sends_configured_headers_and_no_cookies(api):
    async with open_toolset(Http, base_url=f"{api.base_url}/", headers={"Authorization": "Bearer test-token"}) as tools:
        [read_tool] = tools.values()
        assert await call_tool(read_tool, path="orders?a=1", query={"b": [2, 3]}) == "HTTP 200 OK\n\nsuccess"
        assert await call_tool(read_tool, path=f"{api.base_url}/image") == ["HTTP 200 OK", Attachment(b"\x89PNG...")]
    (first, _), (second, _) = api.requests
    assert (first.path_qs, first.headers["Authorization"]) == ("/v1/orders?a=1&b=2&b=3", "Bearer test-token")
    assert "Cookie" not in second.headers


async def test_read_tool_is_idempotent_and_hides_its_headers(api):
    async with open_toolset(Http, base_url=api.base_url, headers={"Authorization": "Bearer test-token"}) as tools:
        [read_tool] = tools.values()
    assert read_tool.idempotent and "test-token" not in str(read_tool.definition)


@pytest.mark.parametrize("extra_input", [{"method": "DELETE"}, {"headers": {"Host": "other"}}, {"body": 1}])
async def test_read_tool_rejects_method_headers_and_body(api, extra_input):
    async with open_toolset(Http, base_url=api.base_url) as tools:
        with pytest.raises(ToolError, match="Invalid input"):
            await call_tool(tools["http"], path="/orders", **extra_input)
    assert not api.requests


async def test_tenant_placeholder_is_filled_from_the_run(api):
    async with open_toolset(Http, base_url=api.base_url + "/{tenant}", headers={"X-Tenant": "{tenant}"}) as tools:
        await call_tool(tools["http"], tenant="Café #1?", path="/orders")
    [(request, _)] = api.requests
    assert (request.path, request.headers["X-Tenant"]) == ("/v1/Café #1?/orders", "Café #1?")


async def test_missing_or_unsafe_tenant_is_rejected(api):
    async with open_toolset(Http, base_url=api.base_url + "/{tenant}", headers={"X-Tenant": "{tenant}"}) as tools:
        for tenant in [None, "", "..", "a/../b", "a%2fb", "a\r\nX-Admin: 1"]:
            with pytest.raises(ToolError, match="tenant"):
                await call_tool(tools["http"], tenant=tenant, path="/orders")
    assert not api.requests


async def test_path_of_another_tenant_is_rejected(api):
    async with open_toolset(Http, base_url=api.base_url + "/{tenant}", headers={"X-Tenant": "{tenant}"}) as tools:
        for path in ["../rival/orders", f"{api.base_url}/acme2/orders"]:
            with pytest.raises(ToolError, match="outside"):
                await call_tool(tools["http"], tenant="acme", path=path)
    assert not api.requests


async def test_random_paths_stay_under_base_url(api):
    fragments = ["/", "/", "..", "..", ".", "%2e", "%252e", "%2f", "\\", "%5c", ";", "@", "?", "#", "a", "\t", "\uff0e"]
    rng = random.Random(1)
    async with open_toolset(Http, base_url=api.base_url) as tools:
        for _ in range(600):
            start = rng.choice(["", "", f"{api.base_url}/", f"{api.origin}/", f"{api.origin}/v1"])
            with suppress(ToolError):
                await call_tool(tools["http"], path=start + "".join(rng.choices(fragments, k=rng.randrange(1, 7))))
    assert len(api.requests) > 100
    for request, _ in api.requests:
        path = unquote(unquote(request.path)).replace("\\", "/").replace(";", "/").replace("\uff0e", ".")
        assert f"{posixpath.normpath(path)}/".startswith("/v1/"), request.raw_path


async def test_redirects_are_limited_and_stay_under_base_url(api):
    other_host = f"127.0.0.1:{allocate_port()}"
    async with open_toolset(Http, base_url=api.base_url) as tools:
        assert "success" in await call_tool(tools["http"], path="/redirect", query={"to": "orders"})
        for location in [
            "/admin",
            "/v10",
            "/v1/%2e%2e/admin",
            f"//{other_host}/v1/",
            f"http://127.0.0.1:{api.port}@{other_host}/v1/",
        ]:
            with pytest.raises(ToolError, match="outside"):
                await call_tool(tools["http"], path="/redirect", query={"to": location})
        with pytest.raises(ToolError, match="redirects"):
            await call_tool(tools["http"], path="/redirect")
    assert {request.path for request, _ in api.requests} == {"/v1/redirect", "/v1/orders"}


async def test_response_body_is_truncated_at_max_bytes(api):
    async with open_toolset(Http, base_url=api.base_url, max_bytes=20_000) as tools:
        for path in ["endless", "bomb"]:
            result = await call_tool(tools["http"], path=path)
            assert "Only the first 20,000 bytes" in result and len(result) < 21_000


async def test_slow_response_times_out(api):
    async with open_toolset(Http, base_url=api.base_url, timeout=0.1) as tools:
        with pytest.raises(TimeoutError):
            await call_tool(tools["http"], path="slow")


async def test_write_methods_get_a_separate_non_idempotent_tool(api):
    async with open_toolset(
        Http, base_url=api.base_url, methods=["get", "post"], approval=["http_write"], retries=2
    ) as tools:
        options = {name: (tool.idempotent, tool.approval, tool.retries) for name, tool in tools.items()}
        assert options == {"http": (True, False, 2), "http_write": (False, True, 0)}


async def test_write_is_sent_once_with_its_idempotency_key(api):
    async with open_toolset(Http, base_url=api.base_url, methods=["get", "post"], retries=2) as tools:
        result = await call_tool(tools["http_write"], method="POST", path="/redirect?to=orders", body={"a": 1})
        assert result == "HTTP 307 Temporary Redirect\nLocation: orders"
        with pytest.raises(ToolError, match="Invalid input"):
            await call_tool(tools["http_write"], method="DELETE", path="/orders")
    [(request, body)] = api.requests
    assert (request.headers["Idempotency-Key"], request.content_type, body) == ("key-1", "application/json", b'{"a":1}')


@pytest.mark.parametrize(
    ("path", "read_error", "write_error"),
    [
        ("status?code=404", ToolError, ToolError),
        ("status?code=429", TransientHttpError, TransientHttpError),
        ("status?code=504", TransientHttpError, UnknownOutcome),
        ("drop", TransientHttpError, UnknownOutcome),
    ],
)
async def test_only_a_write_has_an_unknown_outcome(api, path, read_error, write_error):
    async with open_toolset(Http, base_url=api.base_url, methods=["GET", "PUT"]) as tools:
        with pytest.raises(read_error):
            await call_tool(tools["http"], path=path)
        with pytest.raises(write_error):
            await call_tool(tools["http_write"], method="PUT", path=path)
    assert len(api.requests) == 2


async def test_refused_connection_is_a_transient_error():
    async with open_toolset(Http, base_url=f"http://127.0.0.1:{allocate_port()}", methods=["POST"]) as tools:
        with pytest.raises(TransientHttpError, match="could not be sent"):
            await call_tool(tools["http"], method="POST", path="/")


async def test_invalid_base_url_is_rejected():
    for url in ["shop.example", "file:///", "https://me:pw@shop.example", "https://shop.example?key=1"]:
        with pytest.raises(ValidationError, match="must be an http"):
            build_toolset(Http, base_url=url)


async def test_unknown_tool_in_approval_is_a_config_error():
    with pytest.raises(ConfigError, match="did you mean http_write"):
        async with open_toolset(Http, base_url="https://shop.example", methods=["GET", "PUT"], approval=["http_writ"]):
            pass


async def test_write_is_unknown_unless_the_status_shows_that_it_was_not_applied(api):
    statuses_by_error = {
        UnknownOutcome: [302, 303, 408, 444, 499, 500, 502, 503, 504, 507, 520, 524, 599],
        ToolError: [400, 401, 404, 409, 422],
        TransientHttpError: [429, 501],
    }
    async with open_toolset(Http, base_url=api.base_url, methods=["POST"]) as tools:
        for expected, statuses in statuses_by_error.items():
            for status in statuses:
                with pytest.raises(expected, match=f"HTTP {status}"):
                    await call_tool(tools["http"], method="POST", path="status", query={"code": status})
        with pytest.raises(TransientHttpError, match="Retry-After: 5"):
            await call_tool(tools["http"], method="POST", path="status", query={"code": 503, "Retry-After": 5})


async def test_invalid_charset_does_not_fail_an_applied_write(api):
    async with open_toolset(Http, base_url=api.base_url, methods=["POST"]) as tools:
        query = {"code": 201, "Content-Type": "text/plain; charset=base64"}
        assert await call_tool(tools["http"], method="POST", path="status", query=query) == "HTTP 201 Created\n\ndetail"


async def test_credentials_fill_the_url_and_headers_and_are_masked(api):
    headers = {"Authorization": "Bearer {token}", "X-Scope": '{"ids": {"tenant": "{tenant}"}, "all": {}}'}
    table = {
        "base_url": api.base_url + "/{token}",
        "headers": headers,
        "credentials": "support.sample_credentials:get_token",
    }
    async with open_toolset(Http, **table) as tools:

        async def call_and_mask(tenant):
            await call_tool(tools["http"], tenant=tenant, path="orders")
            return mask_secrets("token-of-a token-of-b")

        masked = await asyncio.gather(call_and_mask("a"), call_and_mask("b"))
    assert masked == ["[secret] token-of-b", "token-of-a [secret]"]
    assert sorted(
        (request.path, request.headers["Authorization"], request.headers["X-Scope"]) for request, _ in api.requests
    ) == [
        (f"/v1/token-of-{name}/orders", f"Bearer token-of-{name}", f'{{"ids": {{"tenant": "{name}"}}, "all": {{}}}}')
        for name in "ab"
    ]


async def test_token_is_also_masked_without_its_scheme(api):
    table = {"headers": {"Authorization": "{token}"}, "credentials": "support.sample_credentials:get_required_token"}
    async with open_toolset(Http, base_url=api.base_url, **table) as tools:
        await call_tool(tools["http"], tenant="acme", path="orders")
    assert mask_secrets("acme-token") == "[secret]"


@pytest.mark.parametrize(
    ("url", "header", "value"),
    [
        ("http://127.0.0.1/{value}", "", ".."),
        ("http://127.0.0.1/{value}", "", "a/b"),
        ("http://127.0.0.1:{value}", "", "1@127.0.0.1"),
        ("http://127.0.0.1:{value}", "", "word"),
        ("http://{value}.localhost", "", "a#"),
        ("http://{tenant}.localhost", "{value}", "a.b"),
        ("http://127.0.0.1", "{value}", "a\r\nX-Admin: 1"),
        ("http://127.0.0.1", '{"id": "{value}"}', 'a", "admin": "1'),
        ("http://127.0.0.1", "id={value}", "a; admin=1"),
    ],
)
async def test_values_cannot_change_the_structure_of_a_request(url, header, value):
    template = EndpointTemplate("shop", url, {"X-Value": header}, "support.sample_credentials:get_tenant_as_value", 30)
    assert await template.resolve_endpoint(Call("key", "run", "80", {}))
    with pytest.raises(ToolError, match=r"not safe|URL is invalid"):
        await template.resolve_endpoint(Call("key", "run", value, {}))


async def test_credentials_timeout_is_not_an_unknown_outcome(api):
    table = {"headers": {"Authorization": "{token}"}, "credentials": "support.sample_credentials:wait_forever"}
    async with open_toolset(Http, base_url=api.base_url, methods=["POST"], timeout=2, **table) as tools:
        with pytest.raises(ToolError, match="credentials function timed out"):
            await call_tool(tools["http"], method="POST", path="orders")
    assert not api.requests


@pytest.mark.parametrize(
    ("table", "error"),
    [
        ({"headers": {"Authorization": "Bearer {token}"}}, r"\{token\} has no value"),
        ({"base_url": "https://{region}.shop.example"}, r"\{region\} has no value"),
        ({"base_url": "https://shop.example/{shop-id}"}, "braces only around"),
        ({"headers": {"X-Key": "{api-key}"}}, "not a valid placeholder"),
        ({"headers": {"X-{tenant}": "1"}}, "invalid name"),
        ({"credentials": "support.sample_credentials:get_token"}, "neither the URL nor a header"),
        ({"headers": {"X-Key": "{token}"}, "credentials": "support.sample_credentials:missing"}, "cannot be imported"),
    ],
)
async def test_invalid_placeholders_are_config_errors(table, error):
    with pytest.raises((ConfigError, ValidationError), match=error):
        async with open_toolset(Http, **{"base_url": "https://shop.example"} | table):
            pass


async def test_parameters_cannot_override_the_method_or_tenant(api):
    async with open_toolset(
        Http, base_url=api.base_url, headers={"X-Org-Id": "{tenant}"}, methods=["GET", "POST"]
    ) as tools:
        method_overrides = ["_method=delete", "%5Fmethod[]=PUT", "a=1;X-HTTP-Method-Override=POST", "method=DELETE"]
        for query in [*method_overrides, "tenant=rival", "tenantId=rival", "org_id=rival"]:
            with pytest.raises(ToolError, match="could override"):
                await call_tool(tools["http"], tenant="acme", path=f"orders?{query}")
        for input in [{"body": {"_method": "DELETE"}}, {"query": {"_method": "DELETE"}}]:
            with pytest.raises(ToolError, match="could override"):
                await call_tool(tools["http_write"], tenant="acme", method="POST", path="orders", **input)
        await call_tool(tools["http"], tenant="acme", path="orders", query={"method": "card", "org_id": "acme"})
    assert [request.query_string for request, _ in api.requests] == ["method=card&org_id=acme"]
