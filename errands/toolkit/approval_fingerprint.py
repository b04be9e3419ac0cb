"""A fingerprint of an approval rule, which differs whenever a deploy may have changed the rule's decisions.

It covers the rule's bytecode and every value that the bytecode reads, through helper functions too.
"""

import builtins
import dis
import enum
import inspect
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import partial
from hashlib import sha256
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

_PROCESS_FINGERPRINT = f"unverifiable {uuid.uuid4()}"
_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
_VALUE_TYPES = (Decimal, Fraction, date, time, timedelta, uuid.UUID)
_CONTAINER_TYPES = (list, tuple, set, frozenset, dict, frozendict, MappingProxyType)
# Their behaviour depends on their arguments, and not on the deploy.
_PURE_MODULES = {"builtins", "datetime", "decimal", "fnmatch", "fractions", "ipaddress", "itertools", "json", "math"}
_PURE_MODULES |= {"operator", "_operator", "re", "string", "unicodedata", "urllib.parse"}
_PURE_FUNCTIONS = (os.path.basename, os.path.dirname, os.path.isabs, os.path.join, os.path.normpath, os.path.splitext)
_IMPURE_BUILTINS = {"__import__", "eval", "exec", "globals", "input", "open", "vars"}


class _UnverifiableError(Exception):
    """The rule reads something that a fingerprint cannot cover, such as a file, the environment or a database."""


def fingerprint_rule(rule: Callable[..., bool]) -> str:
    """An unverifiable rule gets a fingerprint that matches only within this process."""
    try:
        is_routine = inspect.isroutine(rule) or isinstance(rule, partial)
        description = _describe_value(rule if is_routine else rule.__call__, set())  # type: ignore[operator]
    except Exception:
        return _PROCESS_FINGERPRINT
    return sha256(repr(description).encode(errors="backslashreplace")).hexdigest()


def _describe_value(value: Any, visited: set[tuple[int, int]]) -> object:
    """A structure whose `repr` is the same in any process with the same code and data."""
    if type(value) in _SCALAR_TYPES or isinstance(value, _VALUE_TYPES):
        return value
    if isinstance(value, enum.Enum):
        return value.name, _describe_value(value.value, visited)
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if type(value) in _CONTAINER_TYPES:
        items = value.items() if isinstance(value, Mapping) else value
        descriptions = [repr(_describe_value(item, visited)) for item in items]
        return type(value).__name__, sorted(descriptions) if isinstance(value, set | frozenset) else descriptions
    if isinstance(value, CodeType):
        arguments = value.co_varnames, value.co_argcount, value.co_kwonlyargcount
        return (
            value.co_code,
            value.co_exceptiontable,
            value.co_names,
            arguments,
            _describe_value(value.co_consts, visited),
        )
    if any(value is function for function in _PURE_FUNCTIONS):
        return value.__name__
    if isinstance(value, partial):
        return _describe_value([value.func, value.args, value.keywords], visited)
    if inspect.isbuiltin(value) and not isinstance(
        value.__self__, ModuleType | type | None
    ):  # Such as `SET.issuperset`
        return value.__name__, _describe_value(value.__self__, visited)
    if isinstance(value, ModuleType) and value.__name__ in _PURE_MODULES:
        return value.__name__
    if (inspect.isroutine(value) or isinstance(value, type)) and value.__module__ in _PURE_MODULES:
        if value.__name__ in _IMPURE_BUILTINS or isinstance(value, MethodType):
            raise _UnverifiableError
        return value.__module__, value.__qualname__
    if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
        return _describe_function(value.__func__, value.__self__, visited)
    if isinstance(value, FunctionType):
        return _describe_function(value, None, visited)
    raise _UnverifiableError


def _describe_function(function: FunctionType, instance: object, visited: set[tuple[int, int]]) -> object:
    if (key := (id(function), id(instance))) in visited:
        return function.__qualname__
    visited = visited | {key}
    code = function.__code__
    variables = dict(zip(code.co_freevars, (cell.cell_contents for cell in function.__closure__ or ()), strict=True))
    if instance is not None:
        variables[code.co_varnames[0]] = instance
    global_variables = vars(builtins) | function.__globals__
    values = [code, function.__defaults__, function.__kwdefaults__]
    for is_global, name, attributes in _iterate_reads(code):
        if is_global or name in variables:
            values.append(_resolve_attributes((global_variables if is_global else variables)[name], attributes))
    return _describe_value(values, visited)


def _iterate_reads(code: CodeType) -> Iterator[tuple[bool, str, list[str]]]:
    """For each variable that is loaded: whether it is global, its name, and the attributes that are then accessed."""
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME" and instruction.argval not in _PURE_MODULES:
            raise _UnverifiableError
        if not re.search("LOAD_(GLOBAL|NAME|DEREF|FAST)", instruction.opname):
            continue
        attributes = []
        for next_instruction in instructions[index + 1 :]:
            if next_instruction.opname != "LOAD_ATTR":
                break
            attributes.append(next_instruction.argval)
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        for name in names:
            # LOAD_FAST of a cell only builds a closure, whose own reads are found below.
            if "FAST" not in instruction.opname or name not in (*code.co_cellvars, *code.co_freevars):
                yield instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"), name, attributes if name == names[-1] else []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_reads(constant)


def _resolve_attributes(value: Any, attributes: list[str]) -> Any:
    """Follow `settings.LIMIT` or `self.limit` to the first data value, all of which is then fingerprinted."""
    for name in attributes:
        if isinstance(value, (*_SCALAR_TYPES, *_VALUE_TYPES, *_CONTAINER_TYPES, re.Pattern)):
            break
        if isinstance(value, type) and value.__module__ in _PURE_MODULES:
            break
        if isinstance(inspect.getattr_static(value, name), property):  # A property may return another value later.
            raise _UnverifiableError
        value = getattr(value, name)
    return value
