"""Any valid input schema becomes one that the strict scripted model accepts, and arguments are mapped back."""

import json

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from errands import Call, ToolError, tool
from errands.testing import rules
from errands.toolkit.input_schema import NormalizedSchema, drop_malformed_keywords
from errands.toolkit.json_schema import check_output_schema

CALL = Call("key", "run", None, {})
STRING = {"type": "string"}
BY_ID = {"properties": {"kind": {"const": "id"}, "id": {"type": "integer"}}, "required": ["kind", "id"]}
BY_NAME = {"properties": {"kind": {"const": "name"}, "user name": STRING}, "required": ["kind", "user name"]}
# (schema, valid input, invalid input)
CASES = {
    "brackets": (
        {"properties": {"a[b]": STRING, "a_b": STRING, "a(b)": STRING}},
        {"a[b]": "1", "a(b)": "2"},
        {"a[b]": 1},
    ),
    "nested": (
        {"properties": {"a": {"items": {"properties": {"$top": STRING}}}}},
        {"a": [{"$top": "1"}]},
        {"a": [{"$top": 1}]},
    ),
    "long and empty": ({"properties": {"x" * 99: STRING, "": STRING}, "required": [""]}, {"x" * 99: "1", "": "2"}, {}),
    "anyOf": ({"anyOf": [BY_ID, BY_NAME]}, {"kind": "name", "user name": "a"}, {"kind": "id", "user name": "a"}),
    "oneOf of required": (
        {"properties": {"a": STRING, "b": STRING}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"a": "1"},
        {"a": "1", "b": "2"},
    ),
    "allOf of refs": (
        {"allOf": [{"$ref": "#/definitions/id"}], "definitions": {"id": BY_ID}},
        {"kind": "id", "id": 1},
        {},
    ),
    "root ref": (
        {"$ref": "#/$defs/node", "$defs": {"node": {"properties": {"né": STRING, "next": {"$ref": "#/$defs/node"}}}}},
        {"next": {"né": "1"}},
        {"next": {"né": 1}},
    ),
    "ref into a branch": (
        {"anyOf": [{"properties": {"a b": STRING, "c": {"$ref": "#/anyOf/0/properties/a%20b"}}}]},
        {"c": "1"},
        {"c": 1},
    ),
    "draft 7 tuple": (
        {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "properties": {"a": {"items": [STRING], "additionalItems": False}},
        },
        {"a": ["1"]},
        {"a": ["1", "2"]},
    ),
    "anchor": ({"$ref": "#id", "$defs": {"a": {"$anchor": "id", **BY_ID}}}, {"kind": "id", "id": 1}, {}),
    "conditional": ({"allOf": [{"if": {}, "then": BY_ID}]}, {"kind": "id", "id": 1}, {}),
    "nulls": ({"required": None, "properties": {"a": {"description": None, **STRING}}}, {"a": "1"}, {"a": 1}),
    "undeclared draft 4": ({"properties": {"a": {"minimum": 0, "exclusiveMinimum": True}}}, {"a": 1}, {"a": 0}),
    "keywords as data": (
        {"properties": {"a": {"const": {"properties": {"b c": 1}}}}},
        {"a": {"properties": {"b c": 1}}},
        {"a": 1},
    ),
}


def echo(input):
    return input


def check_acceptable(schema):
    rules._check_tools([{"name": "tool", "input_schema": schema}])


def rename_for_model(value, names):
    if isinstance(value, list):
        return [rename_for_model(item, names) for item in value]
    if isinstance(value, dict):
        return {names.get(key, key): rename_for_model(item, names) for key, item in value.items()}
    return value


def convert_input(original_schema, value):
    normalized = NormalizedSchema(drop_malformed_keywords(original_schema))
    api_names = {original: api_name for api_name, original in normalized._original_names.items()}
    return rename_for_model(value, api_names)


@pytest.mark.parametrize("name", CASES)
def test_normalized_schema_accepts_valid_input_and_the_original_schema_validates_it(name):
    schema, valid_input, invalid_input = CASES[name]
    echo_tool = tool(echo, input_schema=schema)
    check_acceptable(echo_tool.input_schema)
    model_input = convert_input(schema, valid_input)
    assert model_input.keys() <= echo_tool.input_schema["properties"].keys()
    jsonschema_rs.Draft202012Validator(echo_tool.input_schema).validate(model_input)
    assert echo_tool.build_arguments(model_input, CALL) == {"input": valid_input}
    with pytest.raises(ToolError, match="Invalid input"):
        echo_tool.build_arguments(convert_input(schema, invalid_input), CALL)


def test_root_any_of_alternatives_are_listed_in_the_description():
    schema = tool(echo, input_schema=CASES["anyOf"][0]).input_schema
    assert schema["required"] == ["kind"]
    assert 'kind="id", id; or kind="name", user name' in schema["description"]


@pytest.mark.parametrize(("level_count", "branch_count"), [(40, 2), (2000, 1)])
def test_unbounded_ref_expansion_is_rejected(level_count, branch_count):
    definitions = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * branch_count} for n in range(level_count)}
    with pytest.raises(ValueError, match=r"expands to more than|chain of \$refs"):
        NormalizedSchema({"$ref": "#/$defs/d0", "$defs": definitions | {f"d{level_count}": BY_ID}})


def test_acceptable_schema_is_unchanged():
    schema = {"type": "object", "properties": {"a": {"anyOf": [STRING, {"$ref": "#/$defs/b"}]}}, "$defs": {"b": BY_ID}}
    assert json.dumps(NormalizedSchema(schema).schema) == json.dumps(schema)


def test_typed_tool_property_names_are_normalized():
    class Query(BaseModel):
        status: str = Field(alias="filter[status]")

    def find(größe: int, query: Query): ...

    find_tool = tool(find)
    check_acceptable(find_tool.input_schema)
    size_name, _ = find_tool.input_schema["properties"]
    [status_name] = find_tool.input_schema["$defs"]["Query"]["properties"]
    arguments = find_tool.build_arguments({size_name: 1, "query": {status_name: "open"}}, CALL)
    assert (arguments["größe"], arguments["query"].status) == (1, "open")


NAMES = st.text("a_[]é $", max_size=3)
OBJECTS = st.recursive(
    st.sampled_from([STRING, True, {}]),
    lambda children: st.one_of(
        st.builds(
            lambda subschemas: {"properties": subschemas, "required": list(subschemas)[:1]},
            st.dictionaries(NAMES, children, max_size=3),
        ),
        st.dictionaries(st.sampled_from(["anyOf", "oneOf", "allOf"]), st.lists(children, min_size=1, max_size=3)),
    ),
    max_leaves=8,
).filter(lambda schema: isinstance(schema, dict) and "type" not in schema)
INPUTS = st.dictionaries(
    NAMES, st.recursive(st.just("x"), lambda subschemas: st.dictionaries(NAMES, subschemas, max_size=2), max_leaves=3)
)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(OBJECTS, INPUTS)
def test_any_schema_is_acceptable_and_names_round_trip(schema, value):
    normalized = NormalizedSchema(schema)
    check_acceptable(normalized.schema)
    assert normalized.restore_names(convert_input(schema, value)) == value


@pytest.mark.parametrize(
    "subschema", [{"properties": {"a": True}}, {"properties": {"a": {"type": "array", "items": False}}}]
)
def test_boolean_subschema_of_an_output_schema_is_reported(subschema):
    with pytest.raises(ValueError, match=r"a subschema is `(true|false)`"):
        check_output_schema({"type": "object", **subschema})
