"""LangGraph with its Postgres checkpointer: one node calls the model, and one runs all of a turn's calls.

By default each checkpoint holds the whole history. With --delta the history is a DeltaChannel, which is in beta.
"""

import asyncio
import operator
import sys
import uuid
from collections.abc import Sequence
from itertools import chain
from typing import Annotated, TypedDict

import uvloop
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import END, START, StateGraph
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from benchmarks.implementations.agent import (
    DATABASE_URL,
    POOL_SIZE,
    Json,
    build_user_message,
    execute_call,
    get_answer,
    get_calls,
    request_reply,
    serve_goals,
)


def extend_history(history: list[Json], writes: Sequence[list[Json]]) -> list[Json]:
    return list(chain(history, *writes))


class State(TypedDict):
    history: Annotated[list[Json], DeltaChannel(extend_history) if "--delta" in sys.argv else operator.add]


def build_update(message: Json) -> State:
    # Wrapped, or a DeltaChannel would turn it into a LangChain message.
    return {"history": [{"message": message}]}


def get_last_message(state: State) -> Json:
    return state["history"][-1]["message"]


async def call_model(state: State) -> State:
    return build_update(await request_reply([entry["message"] for entry in state["history"]]))


async def call_tools(state: State) -> State:
    return build_update(
        build_user_message(await asyncio.gather(*map(execute_call, get_calls(get_last_message(state)))))
    )


async def select_next_node(state: State) -> str:
    return "tools" if get_calls(get_last_message(state)) else END


async def main() -> None:
    builder = StateGraph(State).add_node("model", call_model).add_node("tools", call_tools)
    builder.add_edge(START, "model").add_conditional_edges("model", select_next_node).add_edge("tools", "model")
    settings = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with AsyncConnectionPool(DATABASE_URL, min_size=POOL_SIZE, kwargs=settings, timeout=300) as pool:
        checkpointer = AsyncPostgresSaver(pool)
        await checkpointer.setup()
        graph = builder.compile(checkpointer=checkpointer)

        async def run_agent(goal: str) -> str:
            config = {"configurable": {"thread_id": str(uuid.uuid4())}, "recursion_limit": 10_000}
            return get_answer(
                get_last_message(await graph.ainvoke(build_update(build_user_message(goal)), config, durability="sync"))
            )

        await serve_goals(run_agent)


if __name__ == "__main__":
    uvloop.run(main())
