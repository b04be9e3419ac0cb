"""The refund tool in examples/support."""

import runpy

import pytest

from errands import Call, ToolError
from support.example_shop import copy_example, list_refunds


@pytest.fixture
def example_directory(tmp_path):
    return copy_example(tmp_path)


def test_refund_is_idempotent_by_call_key(example_directory):
    refund = runpy.run_path(f"{example_directory}/support_tools.py")["refund"]
    for _ in range(2):
        assert refund("A-1001", 3000, Call("key-1", "run-1", None, {})) == "Refunded 3000 cents of order A-1001."
    assert list_refunds(example_directory) == [("key-1", "A-1001", 3000)]


def test_refund_rejects_excess_amounts_and_unknown_orders(example_directory):
    refund = runpy.run_path(f"{example_directory}/support_tools.py")["refund"]
    refund("A-1001", 3000, Call("key-1", "run-1", None, {}))
    for order, expected_message in [("A-1001", "Only 400 cents"), ("Z-9", "no order Z-9")]:
        with pytest.raises(ToolError, match=expected_message):
            refund(order, 3000, Call("key-2", "run-1", None, {}))
    assert list_refunds(example_directory) == [("key-1", "A-1001", 3000)]
