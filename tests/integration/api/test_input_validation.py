"""Invalid input gets a 4xx response that names the field, and stores nothing."""

import base64
import json
import socket
import uuid
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.api_helpers import parse_problem

MB = 2**20
UNUSUAL_STRINGS = [
    "\0",
    "a\nb",
    " ",
    "\ud800",
    "\u2028",
    "é😀",
    "'\"\\",
    "%(x)s %s $1 :x",
    "__[POSTCOMPILE_x]",
    "../..",
    "x" * 3000,
]
FILTER_NAMES = ["state", "agent", "reason", "tenant", "since", "until", "metadata", "metadata.k"]
MISSING_RUN_ID = uuid.UUID(int=0)


def build_nested_object(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def build_attachment_fields(type, source, **fields):
    return {"attachments": [{"type": type, "source": source, **fields}]}


def build_base64_source(media_type, data):
    return {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}


def build_text_source(data):
    return {"type": "text", "media_type": "text/plain", "data": data}


def post_json(api, path, body):
    return api.post(path, content=body if isinstance(body, bytes) else json.dumps(body))


@pytest.fixture
def assert_no_run_created(deployment):
    runs_before = deployment.client.page(limit=1).runs
    yield
    assert [run.id for run in deployment.client.page(limit=1).runs] == [run.id for run in runs_before]


INVALID_SUBMISSIONS = [
    *(({"goal": goal}, "goal") for goal in ("", " \n\t\u00a0", None, 7, ["x"], "\ud800")),
    ({"goal": "x" * (MB + 1)}, "goal: may be 1 MB"),
    ({"goal": "é" * (MB // 2 + 1)}, "goal: may be 1 MB"),
    ({"agent": "defualt"}, "agent: there is no 'defualt'; did you mean default?"),
    ({"priorty": "high"}, "'priorty'; did you mean priority?"),
    ({"priority": "urgent"}, "priority"),
    *(({"not_before": time}, "not_before") for time in ("2030-01-05T09:00", "2030-01-05", "20300105", 2030, "soon")),
    *(({"not_before": time}, "not_before") for time in ("0001-01-01T00:00+23:00", "9999-12-31T23:59-23:00")),
    *(({"limits": {"max_turns": n}}, "limits.max_turns") for n in (0, -1, 1.5, "5", True, 2**63)),
    *(({"limits": {"max_cost_usd": n}}, "limits") for n in (0, float("nan"), float("inf"), 10**400)),
    ({"limits": {"max_turn": 1}}, "did you mean max_turns?"),
    *(({"metadata": value}, "metadata") for value in ([], "x", {"a": "\0"}, {"\0": 1}, {"a": "\ud800"}, {"\ud800": 1})),
    ({"metadata": {"a": "x" * 2**14}}, "metadata: may be 16 kB"),
    ({"metadata": build_nested_object(64)}, "64 deep at most, in 'metadata'"),
    *(({"webhook": name}, "webhook") for name in ("biling", "acme", "http://127.0.0.1/hook")),
    *(({name: value}, name) for name in ("tenant", "actor", "idempotency_key") for value in ("", "\0", "x" * 256)),
    *(({"output_schema": schema}, "output_schema") for schema in ("x", {}, {"type": "nope"}, {"$ref": "#/none"})),
    ({"output_schema": {"type": "string", "description": "\ud800"}}, "output_schema"),
    (build_attachment_fields("video", build_text_source("x")), "attachments.0.type"),
    (build_attachment_fields("image", build_text_source("x")), "attachments.0"),
    (build_attachment_fields("document", build_text_source(" ")), "attachments.0.source"),
    (build_attachment_fields("document", build_text_source("x"), title="\ud800"), "attachments"),
    (build_attachment_fields("image", build_base64_source("image/png", b"GIF89a")), "attachments.0.source"),
    (
        build_attachment_fields("image", build_base64_source("image/png", b"\x89PNG") | {"data": "?"}),
        "attachments.0.source",
    ),
]


@pytest.mark.parametrize(
    ("fields", "expected_detail"), INVALID_SUBMISSIONS, ids=[ascii(fields)[:50] for fields, _ in INVALID_SUBMISSIONS]
)
def test_invalid_submission_error_names_the_field(api, assert_no_run_created, fields, expected_detail):
    body = {"goal": "x"} | fields
    for path, payload in {"/v1/runs": body, "/v1/runs/batch": {"runs": [{"goal": "x"}, body]}}.items():
        status, detail = parse_problem(post_json(api, path, payload))
        assert status == 422 and len(detail) < 1000
        assert expected_detail in detail or (path.endswith("batch") and "in 'runs'" in detail)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"null",
        b"[]",
        b'{"goal": "x"',
        b'{"goal": "\xff"}',
        '{"goal": "x"}'.encode("utf-16"),
        b"[" * 10**5,
        b"goal=x",
    ],
    ids=lambda body: repr(body[:20]),
)
def test_body_must_be_a_utf8_json_object(api, assert_no_run_created, body):
    status, detail = parse_problem(post_json(api, "/v1/runs", body))
    assert (status, detail.split(":")[0]) == (422, "body")


@pytest.mark.parametrize(
    ("path", "body", "expected_detail"),
    [
        ("runs/batch", {"runs": []}, "runs"),
        ("runs/batch", {"runs": [{"goal": "x"}] * 1001}, "1000"),
        (f"runs/{MISSING_RUN_ID}/approvals/toolu_1", {}, "approve"),
        (f"runs/{MISSING_RUN_ID}/approvals/toolu_1", {"approve": "no"}, "approve"),
        (f"runs/{MISSING_RUN_ID}/cancel", {"notes": "x"}, "did you mean note?"),
        (f"runs/{MISSING_RUN_ID}/redact", {"actor": ""}, "actor"),
        (f"runs/{MISSING_RUN_ID}/redrive", {"model": "no-such-model"}, "model"),
        (f"runs/{MISSING_RUN_ID}/redrive", {"resolve": {"toolu_1": "skip"}}, "resolve.toolu_1"),
        (f"runs/{MISSING_RUN_ID}/redrive", {"resolve": {"toolu_1": {"result": "x" * 100_001}}}, "100,000"),
        *(
            ("bulk/cancel", {"filter": empty_filter}, "filter")
            for empty_filter in (None, {}, {"metadata": {}}, {"agent": None})
        ),
        ("bulk/cancel", {"filter": {"since": "20300105"}}, "filter.since"),
        ("bulk/cancel", {"filter": {"agnet": "x"}}, "did you mean agent?"),
        ("bulk/cancel?dry_run=true", {"filter": {"agent": "x"}}, "dry_run"),
        ("bulk/redrive", {"filter": {}}, "filter"),
        ("bulk/redrive", {"filter": {"agent": "x"}, "per_second": 0}, "per_second"),
        ("bulk/redrive", {"filter": {"agent": "x"}, "as_of": "2030-01-05T09:00"}, "as_of"),
    ],
    ids=lambda value: str(value).replace(str(MISSING_RUN_ID), "ID")[:40],
)
def test_invalid_action_error_names_the_field(api, path, body, expected_detail):
    status, detail = parse_problem(post_json(api, f"/v1/{path}", body))
    assert status == 422 and expected_detail in detail


@pytest.mark.parametrize(
    ("path", "query"),
    [
        *(("runs", query) for query in ("limit=0", "limit=1001", "cursor=x", "stat=dead", "state=dead&state=queued")),
        *((path, "since=2030-01-05T09:00") for path in ("runs", "summary", "dead-letters", "export")),
        *(("export", query) for query in ("state=failed", "until=2030", "results=perhaps", "metadata.k=%00")),
        ("summary", "by=state,colour"),
        *((f"runs/{MISSING_RUN_ID}", query) for query in ("wait=61", "wait=-1", "wait=nan", "wiat=1")),
        *((f"runs/{MISSING_RUN_ID}/steps", query) for query in ("after=-1", f"after={2**31}", "limit=1001")),
    ],
)
def test_invalid_query_error_names_the_parameter(api, path, query):
    status, detail = parse_problem(api.get(f"/v1/{path}?{query}"))
    assert status == 422 and query.split("=")[0].removesuffix(".k") in detail


@pytest.mark.parametrize(
    "position",
    ["[" * 5000, "[1, 2]", f'["0001-01-01T00:00+23:00", "{MISSING_RUN_ID}"]'],
    ids=["deep", "numbers", "year 0"],
)
def test_malformed_cursor_is_rejected(api, position):
    status, detail = parse_problem(
        api.get("/v1/runs", params={"cursor": base64.urlsafe_b64encode(position.encode()).decode()})
    )
    assert (status, detail.split(":")[0]) == (422, "cursor")


@pytest.mark.parametrize(
    "fields",
    [
        {"goal": "x" * MB},
        {"metadata": {"a": "x" * (2**14 - 8)}},
        {"metadata": build_nested_object(63)},
        {"tenant": "é" * 255},
    ],
    ids=["goal", "metadata", "nesting", "name"],
)
def test_value_at_its_size_limit_is_stored_intact(api, fields):
    run = post_json(api, "/v1/runs", {"goal": "x", "agent": "other"} | fields).json()
    assert run.items() >= fields.items()


@pytest.mark.parametrize("chunked", [False, True], ids=["with a length", "in chunks"])
def test_oversized_body_is_rejected_before_it_is_fully_sent(deployment, assert_no_run_created, chunked):
    framing = "transfer-encoding: chunked" if chunked else f"content-length: {16 * MB + 1}"
    request_head = (
        f"POST /v1/runs HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {deployment.env['ERRANDS_API_KEY']}\r\n{framing}"
    )
    with socket.create_connection(("127.0.0.1", deployment.port), timeout=60) as connection:
        connection.sendall(f"{request_head}\r\n\r\n".encode() + b"%x\r\n%b\r\n" % (MB, b" " * MB) * 17 * chunked)
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_unknown_route_returns_problem_json(api):
    assert parse_problem(api.get("/v1/v1/runs")) == (404, "Not Found: GET /v1/v1/runs")


def test_unsupported_method_returns_problem_json(api):
    assert parse_problem(api.delete("/v1/runs")) == (405, "Method Not Allowed: DELETE /v1/runs")


@pytest.mark.parametrize("string", UNUSUAL_STRINGS, ids=lambda string: ascii(string)[:20])
def test_unusual_strings_cause_no_server_error(deployment, api, string):
    escaped, waiting_path = quote(string, safe="", errors="surrogatepass"), f"/v1/runs/{deployment.run('refund').id}"
    dead_path = f"/v1/runs/{deployment.run('wire').id}"
    get_urls = [
        *(
            f"/v1/{path}?{name}={escaped}"
            for path in ("runs", "summary", "dead-letters", "export")
            for name in FILTER_NAMES
        ),
        *(f"/v1/runs?{query}" for query in (f"cursor={escaped}", f"{escaped}=1", f"metadata.{escaped}=1")),
        *(f"/v1/runs/{escaped}{suffix}" for suffix in ("", "/steps", "/stream")),
    ]
    fields = [{name: string} for name in ("goal", "agent", "tenant", "actor", "webhook", "idempotency_key", string)]
    fields += [
        {"metadata": {string: string}},
        build_attachment_fields("document", build_text_source(string), title=string, context=string),
    ]
    filters = [*({name: string} for name in FILTER_NAMES), {f"metadata.{string}": 1}]
    post_requests = [
        *(("/v1/runs", {"goal": "x", "agent": "unassigned"} | variant) for variant in fields),
        *(
            (f"/v1/bulk/{action}", {"filter": variant, "dry_run": True})
            for action in ("cancel", "redrive")
            for variant in filters
        ),
        *((f"/v1/runs/{escaped}/{action}", {}) for action in ("cancel", "redrive", "redact")),
        *((f"/v1/{path}", {}) for path in (f"agents/{escaped}/pause", f"webhooks/{escaped}/retry")),
        ("/v1/agents/other/pause", {"note": string}),
        ("/v1/agents/other/resume", {}),
        (f"{waiting_path}/approvals/{escaped}", {"approve": True}),
        (f"{waiting_path}/approvals/toolu_1", {"approve": False, "note": string}),
        (f"{waiting_path}/cancel", {"note": string}),
        (f"{dead_path}/redrive", {"resolve": {string: "rerun"}}),
        (f"{dead_path}/redrive", {"model": string}),
        (f"{dead_path}/redrive", {"resolve": {"toolu_1": {"result": string}}, "note": string}),
    ]
    assert [url for url in get_urls if api.get(url).is_server_error] == []
    assert [(path, body) for path, body in post_requests if post_json(api, path, body).is_server_error] == []


characters = st.characters(codec="utf-8", exclude_characters="\0")
scalars = st.none() | st.booleans() | st.integers() | st.floats(-1e15, 1e15) | st.text(characters)
json_values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(characters), inner), max_leaves=5
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(goal=st.text().map("Do \0{}".format), key=st.text(characters), value=scalars, other_value=json_values)
def test_goal_and_metadata_round_trip_and_are_filterable(deployment, goal, key, value, other_value):
    metadata = {"rest": other_value, key: value}
    run = deployment.client.submit(goal, agent="other", metadata=metadata)
    assert (run.goal, run.metadata) == (goal, metadata)
    assert deployment.client.page(metadata={key: value}, limit=1).runs == [run]
