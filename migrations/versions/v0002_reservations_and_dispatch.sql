-- Both timestamps use the database clock, which `as_of` is compared with. `created_at` uses the API's clock.
ALTER TABLE errands.runs
    ADD inserted_at timestamptz NOT NULL DEFAULT now(),
    ADD state_entered_at timestamptz NOT NULL DEFAULT now(),
    ADD is_deferred boolean NOT NULL DEFAULT false,  -- queued with a delay; maintenance clears it once the run is due
    ADD min_event_types smallint NOT NULL DEFAULT 0,  -- a worker that knows fewer types cannot read its trail
    ADD reserved_usd double precision;  -- the estimated cost of its model request in flight, if its agent has a budget
UPDATE errands.runs SET inserted_at = least(created_at, now()), state_entered_at = least(due_at, now()),
    is_deferred = state = 'queued' AND due_at > now()
WHERE state IN ('queued', 'running', 'waiting', 'dead');

-- The seq of each action in the run's last turn whose non-idempotent call started and has no recorded outcome.
CREATE FUNCTION errands.find_unknown_calls(run errands.runs) RETURNS integer[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(
        SELECT min(seq) FROM errands.steps WHERE run_id = run.id AND turn = run.turns AND tool_use_id IS NOT NULL
        GROUP BY tool_use_id
        HAVING max(seq) FILTER (WHERE kind = 'event' AND body = '{"type":"start"}') > coalesce(max(seq) FILTER (
            WHERE kind = 'observation' OR (kind = 'event' AND starts_with(body, '{"type":"rerun"'))), 0)
        ORDER BY 1)
$$;

-- Expose the unknown calls of runs that are already cancelled, unless an operator cancelled their dead letter.
UPDATE errands.runs AS run SET pending = errands.find_unknown_calls(run)
WHERE state = 'cancelled' AND turns > 0 AND NOT redacted AND errands.find_unknown_calls(run) <> '{}' AND NOT EXISTS (
    SELECT FROM errands.steps AS death, errands.steps AS cancellation, errands.keys
    WHERE (death.run_id, death.seq, cancellation.run_id, cancellation.seq) = (run.id, run.seq - 1, run.id, run.seq)
        AND starts_with(death.body, '{"type":"death","reason":"unknown_outcome"') AND keys.role = 'operator'
        AND starts_with(cancellation.body, '{"type":"cancel","by":' || to_json(keys.name)));
CREATE INDEX runs_with_unknown_calls ON errands.runs (state, created_at, id) WHERE state >= 'dead' AND pending <> '{}';

-- Locks these runs until the statement commits, and returns their ids, except those that another transaction has locked.
CREATE FUNCTION errands.lock_runs(ids uuid[]) RETURNS uuid[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
BEGIN
    RETURN ARRAY(SELECT id FROM errands.runs WHERE id = ANY (ids) FOR NO KEY UPDATE SKIP LOCKED);
END $$;

-- Reserves the cost of one model request for each run, in order. `errands.append` releases a reservation in the
-- commit that records the real cost, or the takeover. Each result is 'reserved', 'delayed' or 'exhausted'.
CREATE FUNCTION errands.reserve_budget(
    agent_name text, budget_usd double precision, ids uuid[], seqs integer[], costs_usd double precision[]
) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    settled_usd double precision;
    total_reserved_usd double precision;
    locked_ids uuid[] := errands.lock_runs(ids);  -- Waiting for a row would block the agent's other runs.
BEGIN
    -- Without this lock, two workers could both reserve the same remainder.
    PERFORM pg_advisory_xact_lock(hashtext('errands budget'), hashtext(agent_name));
    SELECT
        (SELECT round(coalesce(sum(cost_usd), 0)::numeric, 10) FROM errands.activity
            WHERE hour >= date_trunc('day', now(), 'UTC') AND agent = agent_name),
        (SELECT coalesce(sum(reserved_usd), 0) FROM errands.runs
            WHERE state = 'running' AND agent = agent_name AND id <> ALL (ids))
    INTO settled_usd, total_reserved_usd;
    FOR i IN 1 .. cardinality(ids) LOOP
        IF settled_usd >= budget_usd THEN
            RETURN NEXT 'exhausted';
        ELSIF total_reserved_usd > 0 AND settled_usd + total_reserved_usd + costs_usd[i] > budget_usd THEN
            RETURN NEXT 'delayed';
        ELSE
            UPDATE errands.runs SET reserved_usd = costs_usd[i] WHERE id = ids[i] AND seq = seqs[i]
                AND ids[i] IN (SELECT unnest(locked_ids));
            total_reserved_usd := total_reserved_usd + costs_usd[i];
            RETURN NEXT 'reserved';
        END IF;
    END LOOP;
END $$;

-- As in the first schema, and also maintains `state_entered_at`, `is_deferred` and `reserved_usd`.
CREATE OR REPLACE FUNCTION errands.append(ids uuid[], writes errands.write[], new_steps errands.new_step[])
RETURNS TABLE (id uuid, cancel jsonb, paused boolean, offered_at timestamptz)
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    WITH written AS (
        UPDATE errands.runs AS run SET
            seq = w.seq, hash = w.hash, seal = w.seal, turns = w.turns,
            input_tokens = run.input_tokens + w.input_tokens,
            output_tokens = run.output_tokens + w.output_tokens,
            cache_read_tokens = run.cache_read_tokens + w.cache_read_tokens,
            cache_write_tokens = run.cache_write_tokens + w.cache_write_tokens,
            cost_usd = run.cost_usd + w.cost_usd,
            state = coalesce(w.state, run.state),
            reason = CASE WHEN w.state IS NULL THEN run.reason ELSE w.reason END,
            detail = CASE WHEN w.state IS NULL THEN run.detail ELSE w.detail END,
            holder = CASE WHEN w.state IS NULL THEN run.holder ELSE w.holder END,
            pending = coalesce(w.pending, CASE WHEN w.state IS NULL THEN run.pending END),
            cancel = CASE WHEN w.state IS NULL THEN run.cancel END,
            model = coalesce(w.model, run.model),
            limits = coalesce(w.limits, run.limits),
            rank = coalesce(w.rank, run.rank),
            reserved_usd = NULL,
            is_deferred = CASE WHEN w.state IS NULL THEN run.is_deferred ELSE w.delay > 0 END,
            -- Resolving a dead letter's calls makes it match a bulk redrive, so that counts as entering its state.
            state_entered_at = CASE WHEN w.state IS NULL AND run.state <> 'dead' THEN run.state_entered_at ELSE now() END,
            answer_seq = CASE WHEN w.state = 'succeeded' THEN w.seq ELSE run.answer_seq END,
            due_at = CASE WHEN w.state IS NULL THEN run.due_at ELSE now() + w.delay * interval '1 second' END,
            offered_at = CASE WHEN w.state IS NULL THEN run.offered_at ELSE now() + w.delay * interval '1 second' END,
            finished_at = CASE WHEN w.state IS NULL THEN run.finished_at WHEN w.state >= 'succeeded' THEN now() END
        FROM unnest(writes) AS w
        WHERE run.id = w.id AND run.id = ANY (ids) AND run.seq = w.after_seq
            AND NOT (w.unless_cancelling AND run.cancel IS NOT NULL)
        RETURNING run.id, run.agent, run.cancel, run.offered_at, w.cost_usd AS spent, w.state AS entered,
            CASE WHEN run.webhook IS NOT NULL AND w.state >= 'waiting' THEN to_jsonb(run) END AS webhook_payload
    ), stepped AS (
        INSERT INTO errands.steps (run_id, at, seq, turn, kind, is_error, tool_use_id, tool, salt, digest, hash, body)
        SELECT * FROM unnest(new_steps) AS step WHERE step.run_id IN (SELECT id FROM written)
    ), announced AS (
        INSERT INTO errands.deliveries (run_id, webhook, run)
        SELECT id, webhook_payload ->> 'webhook', webhook_payload FROM written WHERE webhook_payload IS NOT NULL
    ), counted AS (
        INSERT INTO errands.activity AS total
        SELECT date_trunc('hour', now(), 'UTC'), agent, pg_backend_pid() % 16, sum(spent),
            count(*) FILTER (WHERE entered = 'succeeded'),
            count(*) FILTER (WHERE entered = 'dead'),
            count(*) FILTER (WHERE entered = 'cancelled')
        FROM written WHERE spent > 0 OR entered >= 'succeeded' GROUP BY agent ORDER BY agent
        ON CONFLICT (hour, agent, shard) DO UPDATE SET
            cost_usd = total.cost_usd + excluded.cost_usd, succeeded = total.succeeded + excluded.succeeded,
            dead = total.dead + excluded.dead, cancelled = total.cancelled + excluded.cancelled
    )
    SELECT id, cancel, agent IN (SELECT agent FROM errands.pauses WHERE cause = 'operator'), offered_at FROM written;
END $$;

-- One queue for each agent, rank and tenant. Ids are UUIDv7, so their order is submission order. `offered_at` is in no
-- index, so that selecting a run is a heap-only update.
DROP INDEX errands.runs_queued;
CREATE INDEX runs_queued ON errands.runs (agent, rank, is_deferred, (coalesce(tenant, '') COLLATE "C"), id)
    INCLUDE (priority, due_at) WHERE state = 'queued';
CREATE INDEX runs_deferred ON errands.runs (due_at) WHERE is_deferred;

CREATE VIEW errands.ready_runs AS
SELECT id, agent, rank, coalesce(tenant, '') COLLATE "C" AS tenant, offered_at, min_event_types FROM errands.runs
WHERE state = 'queued' AND NOT is_deferred AND offered_at <= now();

-- The dispatch policy. It selects up to `run_limit` runs of the agents that are not paused, in this order:
--   1. by rank: runs that lost their worker, then priority high, normal and low;
--   2. the tenant with the fewest running runs, and among equals round-robin from `next_tenant`;
--   3. submission order, which also puts a tenant's resumed runs before its new ones.
-- A selected run is hidden from other workers for two seconds, in which the caller claims it.
-- The cost grows with `run_limit` and the number of tenants that have running runs, not with the backlog.
CREATE FUNCTION errands.select_runs(
    worker_id text, agent_names text[], max_ranks smallint[], run_limit integer, next_tenant text, event_types integer
) RETURNS TABLE (id uuid, agent text, rank smallint, tenant text) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET jit = off
AS $$
#variable_conflict use_column
DECLARE
    queue record;
    running_counts jsonb;
    scan_start text;
    has_wrapped boolean;
    tenants text[];  -- the candidates, in round-robin order
    loads integer[];  -- for each candidate, its running and selected runs
    idle_count integer;
    min_load integer;
    quota integer;
    selected errands.ready_runs[];
BEGIN
    FOR queue IN
        SELECT each_rank.rank, array_agg(allowed.agent) AS agents,
            min(first_run.tenant) < max(last_run.tenant) AS has_many_tenants
        FROM unnest(agent_names, max_ranks) AS allowed (agent, max_rank),
            unnest('{0,3,6,9}'::smallint[]) AS each_rank (rank),
            LATERAL (SELECT tenant FROM errands.ready_runs WHERE agent = allowed.agent AND rank = each_rank.rank
                AND min_event_types <= event_types ORDER BY tenant LIMIT 1) AS first_run,
            LATERAL (SELECT tenant FROM errands.ready_runs WHERE agent = allowed.agent AND rank = each_rank.rank
                AND min_event_types <= event_types AND first_run.tenant IS NOT NULL
                ORDER BY tenant DESC LIMIT 1) AS last_run
        WHERE each_rank.rank <= allowed.max_rank AND allowed.agent NOT IN (SELECT agent FROM errands.pauses)
            AND EXISTS (SELECT FROM errands.workers WHERE id = worker_id AND expires_at > now())
        GROUP BY each_rank.rank ORDER BY each_rank.rank
    LOOP
        -- Workers select one at a time, so that none skips a row that another has locked but will not select.
        PERFORM pg_advisory_xact_lock(hashtext('errands dispatch')), set_config('synchronous_commit', 'off', true);
        IF queue.has_many_tenants AND running_counts IS NULL THEN
            SELECT jsonb_object_agg(tenant, run_count) INTO running_counts FROM (
                SELECT coalesce(tenant, '') AS tenant, count(*) AS run_count FROM errands.runs
                WHERE holder IS NOT NULL GROUP BY 1) AS running;
        END IF;
        tenants := '{}';
        loads := '{}';
        scan_start := next_tenant;
        has_wrapped := false;
        WHILE run_limit > 0 LOOP
            -- Skip from tenant to tenant in the index, until there is an idle tenant for every remaining slot.
            idle_count := cardinality(array_positions(loads, 0));
            WHILE scan_start IS NOT NULL AND idle_count < run_limit LOOP
                WITH RECURSIVE scan (tenant, load, next_start, idle_so_far) AS (
                    SELECT NULL::text COLLATE "C", NULL::integer, scan_start COLLATE "C", idle_count
                    UNION ALL
                    SELECT next.tenant, next.load, next.tenant || chr(1), idle_so_far + (next.load = 0)::integer
                    FROM scan, LATERAL (
                        SELECT min(tenant) AS tenant, coalesce((running_counts ->> min(tenant))::integer, 0) AS load
                        FROM unnest(queue.agents) AS queued (agent), LATERAL (
                            SELECT tenant FROM errands.ready_runs
                            WHERE agent = queued.agent AND rank = queue.rank AND tenant >= next_start
                                AND min_event_types <= event_types
                            ORDER BY tenant LIMIT 1) AS head) AS next
                    WHERE idle_so_far < run_limit AND next.tenant IS NOT NULL
                        AND NOT (has_wrapped AND next.tenant >= next_tenant)
                )
                SELECT tenants || array_remove(array_agg(tenant), NULL), loads || array_remove(array_agg(load), NULL),
                    max(next_start), max(idle_so_far)
                INTO tenants, loads, scan_start, idle_count FROM scan;
                IF idle_count < run_limit THEN
                    scan_start := CASE WHEN NOT has_wrapped THEN '' END;
                    has_wrapped := true;
                END IF;
            END LOOP;
            EXIT WHEN cardinality(tenants) = 0;

            -- The least loaded tenants get equal quotas, up to the load of the next ones.
            min_load := (SELECT min(load) FROM unnest(loads) AS load);
            quota := least(
                greatest(run_limit / cardinality(array_positions(loads, min_load)), 1),
                (SELECT min(load) - min_load FROM unnest(loads) AS load WHERE load > min_load));
            selected := ARRAY(
                SELECT head.run FROM unnest((array_positions(loads, min_load))[:run_limit]) AS candidate, LATERAL (
                    SELECT run FROM unnest(queue.agents) AS queued (agent), LATERAL (
                        SELECT id, run FROM errands.ready_runs AS run
                        WHERE agent = queued.agent AND rank = queue.rank AND tenant = tenants[candidate]
                        AND min_event_types <= event_types
                        ORDER BY id LIMIT quota FOR NO KEY UPDATE SKIP LOCKED) AS oldest
                    ORDER BY id LIMIT quota) AS head);
            UPDATE errands.runs SET offered_at = clock_timestamp() + interval '2 seconds'
            WHERE id = ANY (ARRAY(SELECT id FROM unnest(selected)));
            RETURN QUERY SELECT id, agent, rank, tenant FROM unnest(selected);
            EXIT WHEN cardinality(selected) = run_limit;

            -- Drop the tenants that could not fill their quota.
            SELECT coalesce(array_agg(tenant ORDER BY index), '{}'),
                coalesce(array_agg(load + coalesce(run_count, 0) ORDER BY index), '{}')
            INTO tenants, loads
            FROM unnest(tenants, loads) WITH ORDINALITY AS candidate (tenant, load, index) LEFT JOIN (
                SELECT tenant COLLATE "default" AS tenant, count(*)::integer AS run_count FROM unnest(selected) GROUP BY 1
            ) AS served USING (tenant)
            WHERE run_count = quota OR index <> ALL ((array_positions(loads, min_load))[:run_limit]);
            run_limit := run_limit - cardinality(selected);
        END LOOP;
        EXIT WHEN cardinality(tenants) > 0;  -- Candidates remain only if the limit was reached.
    END LOOP;
END $$;
