"""How `tool` builds a tool from a function."""

from decimal import Decimal
from functools import partial
from threading import Lock
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from errands import Attachment, Call, ConfigError, ToolError, tool

CALL = Call("key-1", "run-1", None, {})
type Context = Call


class Request(BaseModel):
    call: Call


def get_order(order: str): ...
def take_varargs(*orders: str): ...
def take_self(self, order: str): ...
def take_lock(lock: type(Lock())): ...
def take_undefined_type(order: Missing): ...  # noqa: F821
def take_aliased_call(call: Context): ...
def take_nested_call(request: Request): ...
def yield_result():
    yield


@pytest.mark.parametrize(
    ("function", "options", "expected_message"),
    [
        (get_order, {"name": "a name"}, "a name is 1 to 64 letters"),
        (get_order, {"retries": 1}, "would repeat its side effects"),
        (get_order, {"timeout": 0}, "must be above zero"),
        (get_order, {"concurrency": 0}, "must be above zero"),
        (get_order, {"idempotant": True}, "unknown option 'idempotant'; did you mean idempotent"),
        (take_varargs, {}, "named arguments only"),
        (take_self, {}, r"use tool\(self.take_self\)"),
        (take_aliased_call, {}, "would come from the model"),
        (take_nested_call, {}, "would come from the model"),
        (take_lock, {}, "tool take_lock: its types have no JSON Schema"),
        (take_undefined_type, {}, "'Missing' is not defined"),
        (yield_result, {}, "not yield it"),
        (partial(get_order), {}, "requires a function, got partial"),
    ],
)
def test_invalid_tool_is_rejected_at_definition(function, options, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        tool(function, **options)


@pytest.mark.parametrize(
    "docstring",
    [
        "Find it.\n\nArgs:\n    order: Its number.",
        "Find it.\n\n:param order: Its number.",
        "Find it.\n\nParameters\n----------\norder : str\n    Its number.",
    ],
    ids=["google", "sphinx", "numpy"],
)
def test_descriptions_come_from_the_docstring(docstring):
    def find(order: str): ...

    find.__doc__ = docstring
    find_tool = tool(find)
    assert (find_tool.description, find_tool.input_schema["properties"]["order"]["description"]) == (
        "Find it.",
        "Its number.",
    )


def test_field_constraints_apply_to_arguments_with_reserved_names():
    @tool
    def find(schema: Annotated[int, Field(gt=0)], json: str = Field("x", max_length=1), *, model_config: bool = True):
        return schema

    assert find.build_arguments({"schema": 1}, CALL) == {"schema": 1, "json": "x", "model_config": True}
    with pytest.raises(ToolError, match=r"schema: .* greater than 0; json: .* at most 1"):
        find.build_arguments({"schema": 0, "json": "xy"}, CALL)


def test_tool_is_still_callable_as_a_function():
    @tool
    def find(order: int):
        return order

    assert find(7) == 7


def test_attachment_in_an_unsupported_format_is_rejected():
    with pytest.raises(ValueError, match="must be a PNG"):
        Attachment(b"<svg/>")


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
def test_return_type_and_call_may_be_imported_under_type_checking(header):
    source = f"""{header}
from decimal import Decimal
from typing import TYPE_CHECKING
if TYPE_CHECKING:
    from pandas import DataFrame
    from errands import Call
def list_orders(minimum: Decimal, call: Call) -> list[DataFrame] | None: ...
"""
    exec(source, namespace := {})
    list_orders = tool(namespace["list_orders"])
    assert list(list_orders.input_schema["properties"]) == ["minimum"]
    assert list_orders.build_arguments({"minimum": "1.5"}, CALL) == {"minimum": Decimal("1.5"), "call": CALL}
