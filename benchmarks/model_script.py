"""The model's script. The answer is a checksum of all tool results, so an implementation cannot skip calls."""

from collections.abc import Iterable
from zlib import crc32

from benchmarks.workloads import CALLS_PER_TURN, build_record
from errands.testing.script import Reply, Request, as_blocks, call


def script(request: Request) -> Reply:
    _, run_number, turn_count, size, delay = request.goal.split()
    turn = request.turn
    if turn < int(turn_count) - 1:
        calls = [call("lookup", {"key": key, "size": int(size)}) for key in _build_keys(run_number, turn)]
        return Reply("I need a few more records before I can write the report.", *calls, delay=float(delay))
    blocks = [block for message in request.body["messages"] for block in as_blocks(message["content"])]
    results = [as_blocks(block["content"])[0]["text"] for block in blocks if block["type"] == "tool_result"]
    return Reply(_format_answer(results), delay=float(delay))


def compute_expected_answer(goal: str) -> str:
    _, run_number, turn_count, size, _ = goal.split()
    return _format_answer(
        build_record(key, int(size)) for turn in range(int(turn_count) - 1) for key in _build_keys(run_number, turn)
    )


def _build_keys(run_number: str, turn: int) -> list[str]:
    return [f"record-{run_number}-{turn}-{index}" for index in range(CALLS_PER_TURN)]


def _format_answer(results: Iterable[str]) -> str:
    return f"The records agree. Their checksum is {sum(crc32(result.strip().encode()) for result in results)}."
