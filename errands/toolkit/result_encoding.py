"""Encoding a tool's return value as JSON, with all of its data. Libraries are recognized without importing them."""

from collections.abc import Iterable, Mapping, MappingView, Sequence, Set
from typing import Any

from pydantic_core import to_jsonable_python

from errands.domain.json_codec import to_text

# For these, `str` is the complete, canonical form. `Promise` is Django's lazy translated string.
_TEXT_CLASS_NAMES = {"Fraction", "Interval", "ObjectId", "Period", "Promise"}
# Polars, PyArrow, NumPy, and the models of most API clients.
_CONVERSION_METHODS = ("to_dicts", "to_pylist", "to_dict", "to_list", "tolist")


class ResultEncodingError(Exception):
    """The message is for the model."""


def encode_result(value: Any) -> str:
    """A string as it is, None as empty text, and anything else as JSON. Raises ResultEncodingError."""
    if isinstance(value, str) or value is None:
        return value or ""
    try:
        if isinstance(value, bytes):  # A whole file in an unsupported format is of no use to the model as hexadecimal.
            return value.decode()
        return to_text(to_jsonable_python(_prepare_value(value), fallback=_convert_and_prepare))
    except Exception as error:
        cause = str(error) if isinstance(error, ResultEncodingError) else f"{type(error).__name__} in encoding it"
        raise ResultEncodingError(f"its result, of type {type(value).__name__}, has no JSON form ({cause})") from error


def _prepare_value(value: Any) -> Any:
    """Replace what Pydantic would fail on or merge: binary data, pandas' NaT, and keys with the same JSON form."""
    if type(value) is dict:
        if len({str(key) for key in value}) < len(value):
            return _prepare_value(list(value.items()))
        return {key: _prepare_value(item) for key, item in value.items()}
    if hasattr(type(value), "_asdict"):  # A named tuple, or an SQLAlchemy row, whose names may repeat.
        return _prepare_value(_convert_record(value._fields, value))
    if type(value) in (list, tuple):
        return list(map(_prepare_value, value))
    if isinstance(value, bytes | bytearray | memoryview):
        try:
            return bytes(value).decode()
        except UnicodeDecodeError:
            return f"\\x{value.hex()}"
    return None if type(value).__name__ == "NaTType" else value


def _convert_and_prepare(value: Any) -> Any:
    return _prepare_value(_convert_value(value))


def _convert_value(value: Any) -> Any:
    """Called for each value that Pydantic cannot serialize."""
    class_names = {base.__name__ for base in type(value).__mro__}
    if "NDFrame" in class_names:
        return _convert_pandas(value)
    if "NAType" in class_names:
        return None
    if class_names & _TEXT_CLASS_NAMES:
        return str(value)
    if class_names & {"ndarray", "generic"} and value.dtype.kind in "Mm":  # `tolist` would give nanosecond counts.
        return value.astype(f"{value.dtype.kind}8[us]").tolist()
    if class_names & {"ndarray", "generic"} and value.dtype.names:
        return list(value) if value.ndim else _convert_record(value.dtype.names, list(value))
    for method_name in _CONVERSION_METHODS:
        if hasattr(type(value), method_name):
            return getattr(value, method_name)()
    if isinstance(value, Mapping) or (class_names & {"Row", "Record"} and hasattr(value, "keys")):  # sqlite3, asyncpg
        return _convert_record(list(value.keys()), value.values() if isinstance(value, Mapping) else value)
    if isinstance(value, Sequence | Set | MappingView) or "QuerySet" in class_names:
        return list(value)
    if hasattr(type(value), "__attrs_attrs__"):
        return {field.name: getattr(value, field.name) for field in value.__attrs_attrs__}
    raise ResultEncodingError(f"{type(value).__name__} is not serializable")


def _convert_record(names: Sequence[Any], values: Iterable[Any]) -> Any:
    """An object, or name and value pairs if a name repeats."""
    pairs = list(zip(names, values, strict=True))
    return dict(pairs) if len(set(names)) == len(names) else pairs


def _convert_pandas(data: Any) -> Any:
    """A list of records, or of values for a Series. An index that is not just the row number becomes a column."""
    has_default_index = data.index.names == [None] and list(data.index) == list(range(len(data)))
    if not has_default_index:
        data = data.reset_index(allow_duplicates=True)
    values = data.astype(object).where(data.notna(), None).to_numpy().tolist()
    if data.ndim == 1:
        return values
    columns = [
        ".".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name) for name in data.columns
    ]
    if len(set(columns)) < len(columns):
        return {"columns": columns, "rows": values}
    return [dict(zip(columns, row, strict=True)) for row in values]
