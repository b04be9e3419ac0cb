"""The model script, the webhook receiver and the helpers of the API tests."""

import asyncio
import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import standardwebhooks

from errands.testing import Reply, call

API_CONFIG = Path(__file__).parents[1] / "integration" / "api" / "errands.toml"
SECRET = "whsec_c2VjcmV0LW9mLXRoZS10ZXN0LXJlY2VpdmVy"
TOOL_NAMES = {"refund": "refund_order", "wire": "wire_money"}
released_goals = set()
"""The model blocks on a goal that begins with "hold" until the goal is in this set."""


async def reply_to_goal(request):
    """The first word of the goal selects the outcome of its run."""
    match request.goal.split(), request.turn:
        case ["refund" | "wire" as keyword, *_], 0:  # The run becomes waiting, or dead with unknown_outcome.
            return Reply(call(TOOL_NAMES[keyword], id="toolu_1"))
        case ["count", turn_count, *_], turn if turn < int(turn_count):
            return Reply(call("increment_number", {"number": turn}))
        case ["hold", *_], _:
            while request.goal not in released_goals:
                await asyncio.sleep(0.01)
    return f"Did: {request.goal}"


def create_http_client(deployment, key=None, url=None):
    """An HTTP client that authenticates with `key`, by default the operator's."""
    headers = {"authorization": f"Bearer {key or deployment.env['ERRANDS_API_KEY']}"}
    return httpx2.Client(base_url=url or deployment.url, headers=headers, timeout=90, trust_env=False, verify=False)


def parse_problem(response):
    """Return the status and the detail of an application/problem+json response."""
    assert response.headers["content-type"] == "application/problem+json", response.text[:200]
    assert response.json()["status"] == response.status_code
    return response.status_code, response.json()["detail"]


def create_dead_letters(deployment, count, **options):
    """Create runs that are dead with reason max_turns, and succeed when redriven."""
    runs = deployment.client.submit_many(["count 1"] * count, limits={"max_turns": 1}, **options)
    return [deployment.wait_until_settled(run) for run in runs]


class VerifyingReceiver(ThreadingHTTPServer):
    """Records only webhooks whose signature the Standard Webhooks library verifies."""

    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _VerifyingHandler)
        self.env = {"RECEIVER_URL": f"http://127.0.0.1:{self.server_port}", "RECEIVER_SECRET": SECRET}
        self.received = defaultdict(list)
        """By run id, each attempt's body with its `path` and `id`."""
        self.statuses_by_goal = {}
        """By goal, the response status instead of 204; None closes the connection without a response."""
        self.slow_endpoint_released = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.slow_endpoint_released.set()
        self.shutdown()
        self.server_close()


class _VerifyingHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["content-length"]))
        body = standardwebhooks.Webhook(SECRET).verify(data, dict(self.headers))
        status = self.server.statuses_by_goal.get(body["run"]["goal"], 204)
        self.server.received[body["run"]["id"]].append(body | {"path": self.path, "id": self.headers["webhook-id"]})
        if self.path == "/slow":
            self.server.slow_endpoint_released.wait()
        if status:
            with suppress(OSError):
                self.send_response(status)
                self.send_header("location", "/elsewhere")
                self.end_headers()

    def log_message(self, *_):
        pass
