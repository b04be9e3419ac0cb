"""One filter serves lists, summaries, exports and bulk calls."""

import json
import re
from collections import Counter
from datetime import timedelta, timezone

import pytest
from sqlalchemy import select
from sqlalchemy.dialects import postgresql

from errands.schemas.requests import RunFilter
from errands.store import tables
from errands.store.run_filters import match_filter, paginate_newest_first
from support.api_helpers import create_dead_letters


@pytest.fixture(scope="module")
def sample_runs(deployment):
    """The runs of two tenants by name, oldest first. All have the metadata key `suite`."""

    def build_options(tenant, **metadata):
        return {"tenant": tenant, "metadata": {"suite": "a b&c=é", **metadata}}

    return {
        "succeeded": deployment.run("Say hello", **build_options("north", row=7)),
        "exhausted": create_dead_letters(deployment, 1, **build_options("north", row="7"))[0],
        "unknown": deployment.run("wire", **build_options("south", row=70)),
        "waiting": deployment.run("refund", **build_options("south", urgent=True)),
        "queued": deployment.client.submit("x", agent="unassigned", **build_options("south")),
    }


def build_sample_filter(**metadata):
    return {"metadata": {"suite": "a b&c=é", **metadata}}


@pytest.mark.parametrize(
    ("filter", "expected_names"),
    [
        ({}, "succeeded exhausted unknown waiting queued"),
        ({"state": "dead"}, "exhausted unknown"),
        ({"reason": "max_turns"}, "exhausted"),
        ({"agent": "unassigned"}, "queued"),
        ({"tenant": "north"}, "succeeded exhausted"),
        ({"tenant": "south", "state": "dead"}, "unknown"),
        ({"since": "unknown"}, "unknown waiting queued"),
        ({"since": "exhausted", "until": "waiting"}, "exhausted unknown"),
        (build_sample_filter(row=7), "succeeded exhausted"),
        (build_sample_filter(urgent=True), "waiting"),
        (build_sample_filter(row=8), ""),
    ],
)
def test_filter_selects_the_same_runs_on_every_route(deployment, sample_runs, filter, expected_names):
    time_zone = timezone(timedelta(hours=5.5))
    time_bounds = {
        key: sample_runs[filter[key]].created_at.astimezone(time_zone) for key in filter.keys() & {"since", "until"}
    }
    client, run_filter, runs = (
        deployment.client,
        build_sample_filter() | filter | time_bounds,
        [sample_runs[name] for name in reversed(expected_names.split())],
    )
    assert list(client.runs(**run_filter)) == runs
    assert list(map(json.loads, client.export(results=True, **run_filter))) == [
        run.model_dump(mode="json") for run in runs
    ]
    assert {group.state: group.count for group in client.summary(**run_filter)} == Counter(run.state for run in runs)
    reasons = Counter(run.reason for run in runs if run.reason)
    assert {group.reason: group.count for group in client.dead_letters(**run_filter)} == reasons
    assert client.cancel_all(run_filter, dry_run=True).count == sum(run.state != "succeeded" for run in runs)
    assert client.redrive_all(run_filter, dry_run=True).count == reasons["max_turns"]


@pytest.mark.parametrize("key", ["v", "batch"])
def test_metadata_filter_matches_only_equal_values(deployment, tenant, key):
    values = [[], ["a"], ["a", "b"], {}, {"a": 1}, {"a": 1, "b": 2}, 1.1, "1.10", 7, "07", True, ""]
    values += ["é" * length for length in (99, 100, 101, 2000)]
    runs = [deployment.client.submit("x", agent="unassigned", tenant=tenant, metadata={key: value}) for value in values]
    assert [list(deployment.client.runs(tenant=tenant, metadata={key: value})) for value in values] == [
        [run] for run in runs
    ]


def test_summary_totals_usage_by_tenant(deployment, sample_runs):
    groups = deployment.client.summary("tenant", **build_sample_filter())
    assert [(group.tenant, group.count) for group in groups] == [("north", 2), ("south", 3)]
    for group in groups:
        usages = [run.usage.model_dump() for run in sample_runs.values() if run.tenant == group.tenant]
        assert group.usage.cost_usd > 0
        assert group.usage.model_dump() == pytest.approx(
            {name: sum(usage[name] for usage in usages) for name in usages[0]}
        )


def test_summary_groups_by_several_fields(deployment, sample_runs):
    groups = deployment.client.summary(["day", "agent", "reason"], **build_sample_filter())
    expected = Counter((str(run.created_at.date()), run.agent, run.reason) for run in sample_runs.values())
    assert {(group.day, group.agent, group.reason): group.count for group in groups} == expected


def test_pagination_neither_skips_nor_repeats_during_concurrent_changes(deployment, tenant):
    def submit_runs(count):
        return deployment.client.submit_many(["x"] * count, agent="unassigned", tenant=tenant)

    runs, seen_ids, cursor = submit_runs(40), [], None
    deployment.execute_sql(
        "UPDATE errands.runs SET created_at = date_trunc('day', now()) WHERE tenant = :tenant", tenant=tenant
    )
    while cursor or not seen_ids:
        page = deployment.client.page(tenant=tenant, state="queued", limit=8, cursor=cursor)
        seen_ids, cursor = seen_ids + [run.id for run in page.runs], page.next_cursor
        deployment.client.cancel(page.runs[-1])
        submit_runs(3)
    assert sorted(seen_ids) == sorted(run.id for run in runs)


@pytest.mark.parametrize("tenant", ["o'brien\\", "%(x)s %s", "$1 :x", "é😀 +&#"])
def test_tenant_filter_accepts_special_characters(deployment, tenant):
    run = deployment.client.submit("x", agent="unassigned", tenant=tenant)
    assert list(deployment.client.runs(tenant=tenant)) == [run]


def test_batch_filter_uses_the_batch_index(isolated_deployment):
    isolated_deployment.client.submit_many({"goal": "x", "metadata": {"batch": f"b{n // 500}"}} for n in range(3000))
    isolated_deployment.execute_sql("ANALYZE errands.runs")
    conditions = match_filter(RunFilter(metadata={"batch": "b0"}))
    query = paginate_newest_first(select(tables.runs).where(*conditions), None, 10)
    sql = query.compile(dialect=postgresql.dialect(), compile_kwargs={"literal_binds": True})
    assert "runs_by_batch" in str(isolated_deployment.execute_sql(f"EXPLAIN {sql}"))


def test_planner_estimates_few_rows_for_a_small_batch(isolated_deployment):
    isolated_deployment.client.submit_many({"goal": "x", "metadata": {"batch": n // 5, "row": n}} for n in range(5000))
    isolated_deployment.execute_sql("ANALYZE errands.runs")

    def estimate_row_count(batch):
        query = f"EXPLAIN SELECT FROM errands.runs WHERE metadata @> jsonb_build_object('batch', {batch})"
        return int(re.search(r"rows=(\d+)", isolated_deployment.execute_sql(query)[0][0])[1])

    assert max(map(estimate_row_count, range(100, 125))) < 20
