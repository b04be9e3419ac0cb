"""Submits runs that each have their own model script, so that concurrent runs can share one scripted model."""

import uuid
from collections import defaultdict
from dataclasses import dataclass

from errands.testing import Reply, call
from errands.testing.process import wait_until
from support import trail_queries
from support.call_log import CallLog, Gate

DEFAULT_ANSWER = "Done."
ENDLESS_REPLY = Reply("This reply never ends.", fault="pings")
"""Streams indefinitely. A request that arrives after the gate has opened gets `DEFAULT_ANSWER` instead."""


@dataclass
class GatedReply:
    """A reply that is sent once the runner's gate is open."""

    reply: Reply | str


class ScriptedRunner:
    """Submits, awaits and inspects scripted runs.

    A scripted response is a str, `Reply`, `Error` or `GatedReply`, or a function from the request to one of those.
    Tools find `call_log` and `gate` through the `metadata` that every submission carries.
    """

    def __init__(self, deployment, model, directory):
        self.deployment, self.client, self.model = deployment, deployment.client, model
        self.call_log, self.gate = CallLog(directory), Gate(directory)
        self.metadata = {"directory": str(directory)}
        self._scripts_by_goal, self._requests_by_goal = {}, defaultdict(list)

    # Submission

    def build_submission(self, *replies):
        """Register a script with one reply per turn. Later turns get `DEFAULT_ANSWER`."""
        return self._register(lambda request: replies[request.turn] if request.turn < len(replies) else DEFAULT_ANSWER)

    def submit(self, *replies, **options):
        """Submit a run with one reply per turn, so a repeated request gets the same reply."""
        return self.client.submit(**self.build_submission(*replies), **options)

    def submit_sequence(self, *responses, **options):
        """Submit a run with one response per request, retries included. The last response repeats."""
        return self.submit_sequences(1, *responses, **options)[0]

    def submit_sequences(self, run_count, *responses, **options):
        submissions = [self._register(_build_sequence_script(responses)) for _ in range(run_count)]
        return self.client.submit_many(submissions, **options)

    def submit_calls(self, *calls, **options):
        return self.submit(Reply(*calls), **options)

    def run_calls(self, *calls, **options):
        return self.wait_until_settled(self.submit_calls(*calls, **options))

    def call_tool(self, name, input=None, **options):
        """Execute one call in a new run, and return its `(content, is_error)`."""
        return self.wait_for_results(self.submit_calls(call(name, input, "only"), **options))["only"]

    def redrive(self, run, *responses, **changes):
        """Redrive `run`. If `responses` are given, they replace the rest of its script as a sequence."""
        if responses:
            self._scripts_by_goal[run.goal] = _build_sequence_script(responses)
        return self.client.redrive(run, **changes)

    # Waiting

    def wait_until_settled(self, run):
        return self.deployment.wait_until_settled(run)

    def wait_for_outcomes(self, *runs):
        """For each run, its reason if it is dead, or else its settled state."""
        return [run.reason or run.state for run in map(self.wait_until_settled, runs)]

    def wait_for_results(self, run):
        """Assert that `run` succeeds, and that its last request's tool results match its trail. Return them by id."""
        run = self.wait_until_settled(run)
        assert run.state == "succeeded", run.detail
        blocks = self.get_requests(run)[-1].results
        results = {block["tool_use_id"]: (block["content"], block.get("is_error", False)) for block in blocks}
        assert results == self.get_observations(run)
        return results

    def wait_until_calls_start(self, *names):
        wait_until(lambda: set(names) <= set(self.call_log.list_names()))

    def assert_succeeds(self, run, answer=DEFAULT_ANSWER):
        run = self.wait_until_settled(run)
        assert (run.state, run.detail, run.answer) == ("succeeded", None, answer)
        return run

    def assert_dies(self, run, reason):
        run = self.wait_until_settled(run)
        assert (run.state, run.reason, run.answer, run.output) == ("dead", reason, None, None), run.detail
        return run

    def skip_backoff(self, run):
        """Wait until `run` is requeued to back off, and make it due. Return the queued run and the seconds skipped."""
        run = wait_until(lambda: current if "Backing off" in ((current := self.get_run(run)).detail or "") else None)
        query = """
            UPDATE errands.runs AS new SET due_at = now(), offered_at = now() FROM errands.runs AS old
            WHERE new.id = :id AND old.id = new.id RETURNING old.due_at - now()"""
        return run, self.deployment.execute_sql(query, id=run.id)[0][0].total_seconds()

    # Inspection

    def get_run(self, run):
        return self.client.get(run)

    def get_state(self, run):
        return self.get_run(run).state

    def get_requests(self, run):
        return self._requests_by_goal[run.goal]

    def list_replayed_blocks(self, run):
        """The assistant content blocks in the run's last request."""
        messages = self.get_requests(run)[-1].body["messages"]
        return [block for message in messages if message["role"] == "assistant" for block in message["content"]]

    def list_content_steps(self, run):
        """All steps except events."""
        return [step for step in self.client.steps(run) if step.kind != "event"]

    def get_transcript(self, run):
        """The `(kind, content)` of each content step after the goal."""
        return [(step.kind, step.content) for step in self.list_content_steps(run)[1:]]

    def list_events(self, run, *types):
        return trail_queries.list_events(self.deployment, run, *types)

    def list_event_steps(self, run, *types):
        return trail_queries.list_event_steps(self.deployment, run, *types)

    def get_observations(self, run):
        """`(content, is_error)` by tool_use_id, in trail order."""
        steps = trail_queries.list_observations(self.deployment, run)
        return {step.tool_use_id: (step.content, step.is_error) for step in steps}

    def list_observed_contents(self, run):
        """Sorted, because the calls of a turn finish in any order."""
        return sorted(step.content for step in trail_queries.list_observations(self.deployment, run))

    def _register(self, script):
        self.model.script = self._respond
        self._scripts_by_goal[goal := uuid.uuid4().hex] = script
        return {"goal": goal, "metadata": self.metadata}

    async def _respond(self, request):
        self._requests_by_goal[request.goal].append(request)
        script = self._scripts_by_goal.get(request.goal)
        response = script(request) if script else DEFAULT_ANSWER
        if callable(response):
            response = response(request)
        if isinstance(response, GatedReply):
            await self.gate.wait_until_open()
            return response.reply
        return DEFAULT_ANSWER if response is ENDLESS_REPLY and self.gate.is_open else response


def _build_sequence_script(responses):
    remaining = iter(responses)
    return lambda _: next(remaining, responses[-1])
