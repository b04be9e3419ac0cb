"""Which output schemas are accepted, and how they are converted for the model."""

import copy

import pytest
from pydantic import BaseModel, Field

from errands.toolkit.json_schema import (
    check_output_schema,
    compile_validator,
    convert_output_schema,
    format_validation_errors,
)

STRING_SCHEMA = {"type": "string"}


class Item(BaseModel):
    number: int = Field(ge=1)


class Order(BaseModel):
    first: Item
    others: list[Item] | None = None


class Tree(BaseModel):
    branches: list[Tree]


class Inventory(BaseModel):
    counts: dict[str, int]


def build_object_schema(schema, **keywords):
    return {"type": "object", "properties": {"a": schema}, **keywords}


def build_ref(name):
    return {"$ref": f"#/$defs/{name}"}


def build_exponential_schema(keyword, level_count):
    """Build a schema in which each level references the next level twice."""
    duplicators = {
        "allOf": lambda subschema: {"allOf": [subschema, subschema]},
        "if": lambda subschema: STRING_SCHEMA | {"if": subschema, "then": subschema},
    }
    definitions = {str(n): duplicators[keyword](build_ref(n + 1)) for n in range(level_count)}
    return build_object_schema(build_ref(0), **{"$defs": definitions | {str(level_count): STRING_SCHEMA}})


def test_refs_can_be_reused():
    schema = build_exponential_schema("allOf", 8)
    assert format_validation_errors(compile_validator(check_output_schema(schema)), {"a": "x"}) == ""


@pytest.mark.parametrize(
    ("schema", "expected_message"),
    [
        (Tree.model_json_schema(), "it is recursive"),
        (build_object_schema({"$ref": "#"}), "it is recursive"),
        (
            build_ref("x")
            | {"$defs": {"x": build_object_schema(build_ref("y")), "y": {"anyOf": [STRING_SCHEMA, build_ref("x")]}}},
            "it is recursive",
        ),
        (build_object_schema(STRING_SCHEMA, anyOf=[build_object_schema(STRING_SCHEMA)]), "cannot stand beside"),
        (
            build_object_schema({"type": "array", "items": STRING_SCHEMA, "oneOf": [{"type": "array"}]}),
            "cannot stand beside",
        ),
        (
            build_object_schema({"$ref": "#x"}, **{"$defs": {"x": STRING_SCHEMA | {"$anchor": "x"}}}),
            "must point inside",
        ),
        (build_object_schema({"$ref": "#/kept/x"}, kept={"x": STRING_SCHEMA}), "must point inside"),
        (build_object_schema({"$ref": "elsewhere.json"}), "not a usable JSON Schema"),
        (build_exponential_schema("allOf", 40), "100,000 values at most"),
        (build_exponential_schema("if", 40), "100,000 values at most"),
        (build_object_schema(STRING_SCHEMA | {"not": {"$ref": "#/properties/a"}}), "100,000 values at most"),
        (build_object_schema(STRING_SCHEMA | {"$id": "inner"}), "only the top level"),
        (build_object_schema({}), "must have a 'type'"),
        (build_object_schema(True), "cannot take this schema"),
        # The API closes every object, so the first two would always be answered with `{}`, and the last never.
        ({"type": "object"}, "list them all at #$"),
        (Inventory.model_json_schema(), "list them all at #/properties/counts$"),
        (build_object_schema(STRING_SCHEMA, required=["a", "b"]), "list them all at #$"),
    ],
)
def test_unsupported_schema_is_rejected(schema, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        check_output_schema(schema)


@pytest.mark.parametrize(
    "schema",
    [
        Order.model_json_schema(),
        build_object_schema(build_ref("a~1b%20c~0"), **{"$defs": {"a/b c~": STRING_SCHEMA}}),
        build_object_schema({"$ref": "#/definitions/x"}, definitions={"x": STRING_SCHEMA}),
        {
            "type": "object",
            "properties": {
                "properties": STRING_SCHEMA,
                "$ref": STRING_SCHEMA,
                "b": {"$ref": "#/properties/properties"},
            },
        },
        {"oneOf": [build_object_schema(STRING_SCHEMA), {"type": ["integer", "null"]}, {"enum": ["a", "b"]}]},
    ],
)
def test_supported_schema_is_accepted_unchanged(schema):
    assert check_output_schema(copy.deepcopy(schema)) == schema


def test_conversion_closes_objects():
    item = convert_output_schema(Order.model_json_schema())["$defs"]["Item"]
    assert item["additionalProperties"] is False


def test_conversion_moves_unenforced_constraints_to_the_description():
    item = convert_output_schema(Order.model_json_schema())["$defs"]["Item"]
    assert item["properties"]["number"] == {"type": "integer", "title": "Number", "description": "{minimum: 1}"}
