"""Converting a tool's input schema to one that the Messages API accepts, and the model's input back.

The converted schema only guides the model, and may be more permissive. Input is validated against the original.
"""

import re
from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import jsonschema_rs

from errands.domain.json_codec import encode_json
from errands.toolkit.json_schema import map_subschemas, resolve_ref

Schema = dict[str, Any]
_COMBINATORS = ("allOf", "anyOf", "oneOf")
_VALID_PROPERTY_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_DEFINITION_REF = re.compile(r"#(/(\$defs|definitions)/[^/]+)?")
_KEYWORD_TYPES = {"description": str, "examples": list, "properties": dict, "required": list, "title": str}
_MAX_FLATTENED_SCHEMAS = 2_000  # A few $refs can otherwise multiply into billions of branches.
_DRAFT_2020_12 = "https://json-schema.org/draft/2020-12/schema"


def drop_malformed_keywords(schema: Any) -> Any:
    """Remove keywords that many MCP servers get wrong and that constrain nothing, such as `"required": null`."""
    if not isinstance(schema, dict):
        return schema
    well_formed = {key: value for key, value in schema.items() if isinstance(value, _KEYWORD_TYPES.get(key, object))}
    return map_subschemas(well_formed, drop_malformed_keywords)


class NormalizedSchema:
    def __init__(self, original: Schema) -> None:
        """Raises ValueError if `original` cannot be converted."""
        self._original = original
        self._original_names: dict[str, str] = {}
        self._ref_names: dict[str, str] = {}
        self._definitions: Schema = {}
        try:
            flat_schema = _flatten_root(original, original, {"#"}, iter(range(_MAX_FLATTENED_SCHEMAS)))
            self.schema: Schema = self._convert_schema(flat_schema | {"type": "object"})
        except RecursionError:
            raise ValueError("its chain of $refs is too long") from None
        if self._definitions:
            self.schema["$defs"] = self.schema.get("$defs", {}) | self._definitions
        try:
            jsonschema_rs.meta.validate(self.schema | {"$schema": _DRAFT_2020_12})
        except jsonschema_rs.ValidationError as error:
            raise ValueError(f"not convertible to JSON Schema draft 2020-12: {error.message}") from None

    def restore_names(self, value: Any) -> Any:
        """The model's input with the property names of the original schema."""
        if self._original_names and isinstance(value, dict):
            return {self._original_names.get(key, key): self.restore_names(item) for key, item in value.items()}
        if self._original_names and isinstance(value, list):
            return [self.restore_names(item) for item in value]
        return value

    def _convert_schema(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        schema = map_subschemas(_upgrade_keywords(schema), self._convert_schema)
        if isinstance(ref := schema.get("$ref"), str) and ref.startswith("#/") and not _DEFINITION_REF.fullmatch(ref):
            schema["$ref"] = self._move_to_definitions(ref)
        if isinstance(properties := schema.get("properties"), dict):
            schema["properties"] = {
                self._rename_property(name): _describe_name(name, item) for name, item in properties.items()
            }
            if any(name not in schema["properties"] for name in properties):  # These would use the original names.
                schema = {
                    key: value for key, value in schema.items() if not key.startswith(("propertyNames", "depend"))
                }
        if isinstance(schema.get("required"), list):
            schema["required"] = [self._rename_property(name) for name in dict.fromkeys(schema["required"])]
        return schema

    def _move_to_definitions(self, ref: str) -> str:
        """Renaming properties and flattening the root would leave a pointer into them dangling."""
        if ref not in self._ref_names:
            name = self._ref_names[ref] = f"_ref{len(self._ref_names)}"
            self._definitions[name] = self._convert_schema(resolve_ref(self._original, ref))
        return f"#/$defs/{self._ref_names[ref]}"

    def _rename_property(self, name: str) -> str:
        """The digest keeps the new name distinct from every other property, and from keys of free-form objects."""
        if _VALID_PROPERTY_NAME.fullmatch(name):
            return name
        stem = re.sub(r"[^a-zA-Z0-9_.-]+", "_", name).strip("_")[:55]
        api_name = f"{stem}_{sha256(name.encode(errors='replace')).hexdigest()[:8]}"
        self._original_names[api_name] = name
        return api_name


def _describe_name(name: str, schema: Any) -> Any:
    """Descriptions and validation errors use the original name, so the model must know it."""
    if _VALID_PROPERTY_NAME.fullmatch(name) or not isinstance(schema, dict):
        return schema
    return _append_description(schema, f"This is the argument `{name}`.")


def _append_description(schema: Schema, sentence: str) -> Schema:
    return schema | {"description": f"{schema.get('description', '')} {sentence}".strip()}


def _upgrade_keywords(schema: Schema) -> Schema:
    """Rewrite the keywords of drafts 4 to 2019-09 that draft 2020-12 rejects."""
    schema = {key: value for key, value in schema.items() if key not in ("$schema", "$recursiveAnchor")}
    if anchor := str(schema.get("$id", "")).partition("#")[2]:
        del schema["$id"]
        if re.fullmatch(r"[A-Za-z_][\w.-]*", anchor):
            schema["$anchor"] = anchor
    if isinstance(schema.get("items"), list):
        if prefix_items := schema.pop("items"):
            schema["prefixItems"] = prefix_items
        if "additionalItems" in schema:
            schema["items"] = schema.pop("additionalItems")
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
    return schema


def _flatten_root(schema: Any, root: Schema, visited_refs: set[str], budget: Iterator[int]) -> Schema:
    """Merge the properties of `$ref`, `allOf`, `anyOf` and `oneOf` into `schema`. The API rejects them at the root."""
    if not isinstance(schema, dict):
        return {}
    if next(budget, None) is None:
        raise ValueError(f"its root expands to more than {_MAX_FLATTENED_SCHEMAS:,} subschemas")
    flat = {key: value for key, value in schema.items() if key not in ("$ref", *_COMBINATORS)}
    parts = list(schema.get("allOf", []))
    if (ref := schema.get("$ref")) and ref not in visited_refs:
        parts.append(_find_ref_target(root, ref))
        visited_refs = visited_refs | {ref}
    for part in (_flatten_root(part, root, visited_refs, budget) for part in parts):
        flat = _merge_objects(flat, part.get("properties", {}), part.get("required", []), "allOf")
        if "description" in part:
            flat = _append_description(flat, part["description"])
    for keyword in ("then", "else"):  # Their arguments are optional, but the model must know of them.
        if properties := _flatten_root(schema.get(keyword), root, visited_refs, budget).get("properties"):
            flat = flat | {"properties": properties | flat.get("properties", {})}
    for keyword in ("anyOf", "oneOf"):
        if not (branches := [_flatten_root(branch, root, visited_refs, budget) for branch in schema.get(keyword, [])]):
            continue
        properties = {}
        for branch in branches:
            properties = _merge_properties(properties, branch.get("properties", {}), "anyOf")
        required_sets = [branch.get("required", []) for branch in branches]
        always_required = [name for name in required_sets[0] if all(name in names for names in required_sets)]
        flat = _merge_objects(flat, properties, always_required, "allOf")
        alternatives = "; or ".join(map(_summarize_branch, branches))
        flat = _append_description(flat, f"Give the arguments of one alternative: {alternatives}.")
    return flat


def _find_ref_target(root: Schema, ref: str) -> Any:
    """By JSON Pointer, or by the `$anchor` or `$id` of a definition."""
    ref = ref.removeprefix(str(root.get("$id", ""))) or "#"
    for definition in (root.get("definitions", {}) | root.get("$defs", {})).values():
        if isinstance(definition, dict) and ref in (definition.get("$id"), f"#{definition.get('$anchor')}"):
            return definition
    return resolve_ref(root, ref)


def _merge_objects(schema: Schema, properties: Schema, required: list[str], combinator: str) -> Schema:
    merged = schema | {"properties": _merge_properties(schema.get("properties", {}), properties, combinator)}
    return merged | {"required": [*schema.get("required", []), *required]} if required else merged


def _merge_properties(first: Schema, second: Schema, combinator: str) -> Schema:
    merged = first | second
    for name in first.keys() & second.keys():
        if first[name] != second[name]:
            is_combined = isinstance(first[name], dict) and first[name].keys() == {combinator}
            merged[name] = {combinator: [*(first[name][combinator] if is_combined else [first[name]]), second[name]]}
    return merged


def _summarize_branch(branch: Schema) -> str:
    properties, required = branch.get("properties", {}), branch.get("required", [])
    arguments = []
    for name in dict.fromkeys([*required, *properties]):
        match properties.get(name):
            case {"const": value} | {"enum": [value]}:
                arguments.append(f"{name}={encode_json(value).decode()}")
            case _:
                arguments.append(name if name in required else f"{name} (optional)")
    return ", ".join(arguments) or "none"
