"""How tool results are encoded as JSON."""

import json
import sqlite3
from collections import deque
from datetime import date
from decimal import Decimal
from email.message import Message
from fractions import Fraction
from types import MappingProxyType
from xml.etree.ElementTree import Element

import attrs
import numpy
import pandas
import pytest
import sqlalchemy

from errands.toolkit.result_encoding import ResultEncodingError, encode_result


@attrs.define
class Point:
    x: int


class Order:
    def __str__(self):
        return "Order 7"


def fetch_sqlite_rows():
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    return connection.execute("SELECT 1 AS id, NULL AS note").fetchall()


def fetch_sqlalchemy_result(query="SELECT 1 AS id"):
    return sqlalchemy.create_engine("sqlite://").connect().execute(sqlalchemy.text(query))


FRAME = pandas.DataFrame(
    {
        "id": [2**60 + 1, 2],
        "ratio": [1 / 3, None],
        "count": pandas.array([1, None], "Int64"),
        "at": pandas.to_datetime(["2030-01-02T03:04:05Z", None]),
        "price": [Decimal("1.10"), None],
        "paid": [True, False],
    }
)
RECORDS = [
    {"id": 2**60 + 1, "ratio": 1 / 3, "count": 1, "at": "2030-01-02T03:04:05Z", "price": "1.10", "paid": True},
    {"id": 2, "ratio": None, "count": None, "at": None, "price": None, "paid": False},
]
SALES = pandas.DataFrame({"city": ["a", "a", "b"], "n": [1, 2, 4]})
CASES = {
    "frame": (lambda: FRAME, RECORDS),
    "nested frame": (lambda: {"rows": FRAME}, {"rows": RECORDS}),
    "frame as records": (lambda: FRAME.to_dict("records"), None),
    "empty frame": (lambda: SALES[:0], []),
    "grouped": (lambda: SALES.groupby("city").n.sum(), [{"city": "a", "n": 3}, {"city": "b", "n": 4}]),
    "multi-level": (lambda: SALES[2:].groupby("city").agg(["min", "max"]), [{"city": "b", "n.min": 4, "n.max": 4}]),
    "unnamed index": (lambda: pandas.DataFrame({"n": [1]}, index=[2030]), [{"index": 2030, "n": 1}]),
    "repeated column": (lambda: SALES[["n", "n"]][:1], {"columns": ["n", "n"], "rows": [[1, 1]]}),
    "series": (lambda: SALES.n, [1, 2, 4]),
    "array": (lambda: numpy.arange(2000).reshape(2, -1), [list(range(1000)), list(range(1000, 2000))]),
    "scalars": (lambda: {numpy.int64(1): numpy.int64(2), "b": numpy.True_}, {"1": 2, "b": True}),
    "nanoseconds": (lambda: numpy.array(["2030-01-02"], "M8[ns]"), ["2030-01-02T00:00:00"]),
    "sqlite": (fetch_sqlite_rows, [{"id": 1, "note": None}]),
    "sqlalchemy rows": (lambda: fetch_sqlalchemy_result().all(), [{"id": 1}]),
    "sqlalchemy mappings": (lambda: fetch_sqlalchemy_result().mappings().all(), [{"id": 1}]),
    "collections": (
        lambda: [deque([1]), range(2), {"a": 1}.values(), MappingProxyType({"a": 1})],
        [[1], [0, 1], [1], {"a": 1}],
    ),
    "repeated names": (lambda: fetch_sqlalchemy_result("SELECT 1 AS id, 2 AS id").all(), [[["id", 1], ["id", 2]]]),
    "named tuples": (lambda: list(SALES[:1].itertuples(index=False)), [{"city": "a", "n": 1}]),
    "record array": (lambda: SALES[:1].to_records(index=False), [{"city": "a", "n": 1}]),
    "binary": (lambda: pandas.DataFrame({"data": [b"\xff", b"ok"]}), [{"data": "\\xff"}, {"data": "ok"}]),
    "equal keys": (lambda: {1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
    "values": (lambda: [Point(1), Fraction(1, 3), date(2030, 1, 2), "a\ud800"], [{"x": 1}, "1/3", "2030-01-02", "a?"]),
}


@pytest.mark.parametrize("name", CASES)
def test_encoding_preserves_data_and_types(name):
    build_value, expected = CASES[name]
    actual = json.loads(encode_result(build_value()), parse_constant=lambda _: None)
    assert json.dumps(actual) == json.dumps(RECORDS if expected is None else expected)


@pytest.mark.parametrize(
    "value",
    [Order(), {"order": [Order()]}, object(), Element("order"), Message(), len, b"\xff"],
    ids=lambda value: type(value),
)
def test_value_without_a_json_form_is_an_error(value):
    with pytest.raises(ResultEncodingError, match="has no JSON form"):
        encode_result(value)
