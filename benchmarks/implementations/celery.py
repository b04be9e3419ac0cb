"""A plain Celery task, which commits a row for the goal, each reply and each call. It cannot resume from them."""

import json
import os
import sys
from itertools import count

import sqlalchemy as sa
from celery import Celery, Task

from benchmarks.implementations.agent import DATABASE_URL, POOL_SIZE, Json, build_user_message, get_answer, get_calls
from benchmarks.implementations.sync_agent import execute_call, request_reply

app = Celery(broker=os.environ["ERRANDS_REDIS_URL"], backend=os.environ["ERRANDS_REDIS_URL"])
url = sa.make_url(DATABASE_URL).set(drivername="postgresql+psycopg")
engine = sa.create_engine(url, pool_size=POOL_SIZE, max_overflow=0, pool_timeout=300)
steps = sa.Table(
    "steps",
    sa.MetaData(),
    sa.Column("run_id", sa.Uuid(as_uuid=False), primary_key=True),
    sa.Column("seq", sa.Integer, primary_key=True),
    sa.Column("at", sa.DateTime(timezone=True), server_default=sa.func.now()),
    sa.Column("content", sa.JSON),
)
insert_step = steps.insert()


@app.task(name="run", bind=True, acks_late=True)
def run_agent(task: Task, goal: str) -> str:
    seq = count(1)

    def commit_step(content: Json) -> Json:
        with engine.begin() as connection:
            connection.execute(insert_step, {"run_id": task.request.id, "seq": next(seq), "content": content})
        return content

    messages = [commit_step(build_user_message(goal))]
    while get_calls(reply := commit_step(request_reply(messages))):
        messages += [reply, build_user_message([commit_step(execute_call(call)) for call in get_calls(reply)])]
    return get_answer(reply)


if __name__ == "__main__":
    steps.create(engine)
    for line in sys.stdin:
        results = [run_agent.delay(goal) for goal in json.loads(line)]
        print(json.dumps([result.get() for result in results]), flush=True)
