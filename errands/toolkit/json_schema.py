"""JSON Schemas that users supply, for a tool's input or a run's output."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

lazy from errands.sdk import anthropic

MAX_SCHEMA_VALUES = 100_000
_REF_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")
_EXTERNAL_REF_MESSAGE = "a $ref must point inside the schema, as in #/$defs/NAME"
_SCHEMA_MAP_KEYWORDS = {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
_SCHEMA_KEYWORDS = {"additionalItems", "additionalProperties", "allOf", "anyOf", "contains", "contentSchema", "else"}
_SCHEMA_KEYWORDS |= {"if", "items", "not", "oneOf", "prefixItems", "propertyNames", "then"}
_SCHEMA_KEYWORDS |= {"unevaluatedItems", "unevaluatedProperties"}
_BOOLEAN_KEYWORDS = {"additionalItems", "additionalProperties", "unevaluatedItems", "unevaluatedProperties"}


def compile_validator(schema: dict[str, Any]) -> jsonschema_rs.Validator:
    """Compile a schema, or raise ValueError. No `$ref` is fetched, and no pattern can take exponential time."""
    try:
        return jsonschema_rs.validator_for(
            schema,
            retriever=_reject_remote_ref,
            validate_formats=True,
            pattern_options=jsonschema_rs.FancyRegexOptions(),
        )
    except (jsonschema_rs.ValidationError, jsonschema_rs.ReferencingError) as error:
        raise ValueError(f"not a usable JSON Schema: {error.message}") from None


def build_input_validator(schema: dict[str, Any]) -> jsonschema_rs.Validator:
    """Like `compile_validator`, but also accepts a schema that uses an older draft's keywords without `$schema`."""
    try:
        return compile_validator(schema)
    except ValueError:
        for draft in ("07", "04"):
            with suppress(ValueError):
                return compile_validator(schema | {"$schema": f"http://json-schema.org/draft-{draft}/schema#"})
        raise


def map_subschemas(schema: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """A copy with each direct subschema converted. Data, such as a `default` or an `enum`, is left as it is."""
    converted = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            converted[keyword] = {name: convert(subschema) for name, subschema in value.items()}
        elif keyword in _SCHEMA_KEYWORDS:
            converted[keyword] = list(map(convert, value)) if isinstance(value, list) else convert(value)
    return converted


def format_validation_errors(validator: jsonschema_rs.Validator, value: Any) -> str:
    """Describe up to 10 validation errors in `value` for the model. Returns "" if it is valid."""
    errors = islice(validator.iter_errors(value), 10)
    return "; ".join(
        f"{'.'.join(map(str, error.instance_path)) or 'top level'}: {error.message[:500]}" for error in errors
    )


def convert_output_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """The part of an output schema that the Messages API enforces, with the rest moved into descriptions."""
    if "definitions" in schema:  # The older name for `$defs`, which the SDK would turn into a description.
        schema = json.loads(json.dumps(schema).replace('"$ref": "#/definitions/', '"$ref": "#/$defs/'))
        schema["$defs"] = schema.pop("definitions") | schema.get("$defs", {})
    return anthropic.transform_schema(schema)


def check_output_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the schema if both Errands and the Messages API can use it, or raise ValueError."""
    compile_validator(schema)
    try:
        _check_subschemas(convert_output_schema(_reject_boolean_subschemas(schema)))
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"the Messages API cannot take this schema: {error}") from None
    if _count_values(schema) > MAX_SCHEMA_VALUES:
        raise ValueError(f"it may have {MAX_SCHEMA_VALUES:,} values at most, with each $ref written out")
    return schema


def _reject_boolean_subschemas(schema: Any) -> Any:
    if isinstance(schema, bool):
        raise ValueError(f"a subschema is `{json.dumps(schema)}`, but each must be an object with a `type`")
    if isinstance(schema, dict):
        map_subschemas({key: schema[key] for key in schema.keys() - _BOOLEAN_KEYWORDS}, _reject_boolean_subschemas)
    return schema


def _count_values(schema: dict[str, Any]) -> int:
    """Count values with $refs expanded, up to MAX_SCHEMA_VALUES. Nested $refs can make validation exponential."""
    value_count, pending_values = 0, list[Any]([schema])
    while pending_values and value_count <= MAX_SCHEMA_VALUES:
        value_count += 1
        if isinstance(value := pending_values.pop(), list):
            pending_values += value
        elif isinstance(value, dict):
            if value is not schema and isinstance(value.get("$id"), str):  # It would change what a $ref means.
                raise ValueError("only the top level may have an $id")
            pending_values += value.values()
            pending_values += [
                resolve_ref(schema, value[key]) for key in _REF_KEYWORDS if isinstance(value.get(key), str)
            ]
    return value_count


def resolve_ref(schema: Any, ref: str) -> Any:
    base, *segments = unquote(ref).split("/")
    with suppress(LookupError, ValueError, TypeError):
        for segment in segments:
            schema = schema[int(segment) if isinstance(schema, list) else segment.replace("~1", "/").replace("~0", "~")]
        if base == "#":
            return schema
    raise ValueError(_EXTERNAL_REF_MESSAGE)


def _check_subschemas(schema: dict[str, Any]) -> None:
    """Reject subschemas that the SDK accepts, but for which the API returns 400 or can generate only `{}`."""
    subschemas = dict(_walk_subschemas(schema, "#"))
    reference_graph: TopologicalSorter[str] = TopologicalSorter()
    for pointer, subschema in subschemas.items():
        if "anyOf" in subschema and subschema.keys() & {"properties", "items"}:
            raise ValueError("anyOf and oneOf cannot stand beside properties or items")
        if (properties := subschema.get("properties")) is not None and (
            not properties or set(subschema.get("required", ())) - set(properties)
        ):
            raise ValueError(f"the model can write only keys that are in `properties`; list them all at {pointer}")
        if "$ref" in subschema:
            if (target := unquote(subschema["$ref"])) not in subschemas:
                raise ValueError(_EXTERNAL_REF_MESSAGE)
            reference_graph.add(pointer, target)
        reference_graph.add(pointer, *(child_pointer for child_pointer, _ in _iterate_children(subschema, pointer)))
    try:
        reference_graph.prepare()
    except CycleError:
        raise ValueError("it is recursive") from None


def _walk_subschemas(schema: dict[str, Any], pointer: str) -> Iterator[tuple[str, dict[str, Any]]]:
    yield pointer, schema
    for child_pointer, child in _iterate_children(schema, pointer):
        yield from _walk_subschemas(child, child_pointer)


def _iterate_children(schema: dict[str, Any], pointer: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if "items" in schema:
        yield f"{pointer}/items", schema["items"]
    for key in ("properties", "$defs", "anyOf", "allOf"):
        children = schema.get(key, {})
        for name, child in children.items() if isinstance(children, dict) else enumerate(children):
            yield f"{pointer}/{key}/{str(name).replace('~', '~0').replace('/', '~1')}", child


def _reject_remote_ref(uri: str) -> Any:
    raise ValueError("a $ref must point inside the schema")
