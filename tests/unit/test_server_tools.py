import pytest
from anthropic import types
from pydantic import TypeAdapter, ValidationError

from errands.tools.server import CodeExecution, WebFetch, WebSearch
from support.toolset_harness import ASYNC_MARKS, build_toolset, open_toolset

pytestmark = ASYNC_MARKS


@pytest.mark.parametrize(
    ("toolset_class", "table", "name"),
    [
        (WebSearch, {}, "web_search"),
        (
            WebSearch,
            {"max_uses": 3, "allowed_domains": ["example.com"], "user_location": {"city": "Oslo"}},
            "web_search",
        ),
        (WebFetch, {}, "web_fetch"),
        (WebFetch, {"citations": True, "max_content_tokens": 9, "blocked_domains": ["example.com"]}, "web_fetch"),
        (CodeExecution, {}, "code_execution"),
    ],
)
async def test_definitions_match_the_sdk_types(toolset_class, table, name):
    async with open_toolset(toolset_class, **table) as tools:
        definition = tools[name].definition
    assert table.keys() <= definition.keys()
    sdk_types = {
        WebSearch: types.WebSearchTool20260318Param,
        WebFetch: types.WebFetchTool20260318Param,
        CodeExecution: types.CodeExecutionTool20260521Param,
    }
    assert TypeAdapter(sdk_types[toolset_class]).validate_python(definition) == definition


@pytest.mark.parametrize(
    ("table", "error"),
    [
        ({"approval": True}, "approval cannot apply"),
        ({"timeout": 5}, "timeout cannot apply"),
        ({"description": "The web"}, "description cannot apply"),
        ({"allowed_domains": []}, "is empty"),
        ({"allowed_domains": ["a.example"], "blocked_domains": ["b.example"]}, "not both"),
    ],
)
async def test_inapplicable_settings_are_rejected(table, error):
    with pytest.raises(ValidationError, match=error):
        build_toolset(WebSearch, **table)


@pytest.mark.parametrize("setting", ["allowed_domains", "blocked_domains"])
@pytest.mark.parametrize(
    ("toolset_class", "entry", "error"),
    [
        (WebFetch, "example.com/admin", "would match nothing"),
        (WebFetch, "example.com/*", "would match nothing"),
        (WebSearch, "https://example.com", "has a scheme"),
        (WebSearch, "*.example.com", "has a wildcard"),
        (WebSearch, "bücher.example", "Punycode"),
        *((WebSearch, entry, "not a domain") for entry in ["", "a.example:80", "a.example, b.example", "a.example/?q"]),
    ],
)
async def test_invalid_domain_entries_are_rejected(setting, toolset_class, entry, error):
    with pytest.raises(ValidationError, match=error):
        build_toolset(toolset_class, **{setting: [entry]})


async def test_domain_lists_are_normalized():
    async with open_toolset(WebSearch, blocked_domains=["A.example/", "a.example", "b.example/*/News"]) as tools:
        assert tools["web_search"].definition["blocked_domains"] == ["a.example", "b.example/*/News"]


async def test_empty_blocked_domains_is_omitted():
    async with open_toolset(WebFetch, blocked_domains=[]) as tools:
        assert "blocked_domains" not in tools["web_fetch"].definition
