"""DBOS: a workflow with a step for each model request and each call. It is called directly, with no queue.

It runs on threads, which uses less CPU than an async workflow.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

from dbos import DBOS

from benchmarks.implementations import sync_agent
from benchmarks.implementations.agent import DATABASE_URL, build_user_message, get_answer, get_calls

request_reply = DBOS.step()(sync_agent.request_reply)
execute_call = DBOS.step()(sync_agent.execute_call)


@DBOS.workflow()
def run_agent(goal: str) -> str:
    messages = [build_user_message(goal)]
    while get_calls(reply := request_reply(messages)):
        messages += [reply, build_user_message([execute_call(call) for call in get_calls(reply)])]
    return get_answer(reply)


if __name__ == "__main__":
    DBOS(config={"name": "bench", "system_database_url": DATABASE_URL})
    DBOS.launch()
    with ThreadPoolExecutor(int(sys.argv[1])) as executor:
        for line in sys.stdin:
            print(json.dumps(list(executor.map(run_agent, json.loads(line)))), flush=True)
