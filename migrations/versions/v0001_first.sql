-- The order counts: the states from 'succeeded' on are finished, and those from 'waiting' on have a webhook.
CREATE TYPE errands.state AS ENUM ('queued', 'running', 'waiting', 'succeeded', 'dead', 'cancelled');
CREATE TYPE errands.kind AS ENUM ('goal', 'thought', 'action', 'observation', 'answer', 'event');
CREATE TYPE errands.priority AS ENUM ('high', 'normal', 'low');

-- A migration that older code could not work with raises this to its own number.
CREATE TABLE errands.compatibility (oldest_code integer NOT NULL);
INSERT INTO errands.compatibility VALUES (1);

-- Where each run's trail has got to. Only a change of state touches an indexed column, and pages keep room for the
-- rest to be updated in place.
CREATE TABLE errands.runs (
    id uuid PRIMARY KEY,
    agent text NOT NULL,
    tenant text,
    priority errands.priority NOT NULL,
    rank smallint NOT NULL,  -- its Celery priority while queued
    state errands.state NOT NULL DEFAULT 'queued',
    reason text,
    detail text,
    holder text,
    cancel jsonb,  -- who asked its holder to cancel it
    seq integer NOT NULL,
    hash bytea NOT NULL,
    seal bytea,
    turns integer NOT NULL DEFAULT 0,
    model text NOT NULL,
    limits jsonb NOT NULL,
    input_tokens bigint NOT NULL DEFAULT 0,
    output_tokens bigint NOT NULL DEFAULT 0,
    cache_read_tokens bigint NOT NULL DEFAULT 0,
    cache_write_tokens bigint NOT NULL DEFAULT 0,
    cost_usd double precision NOT NULL DEFAULT 0,
    pending integer[],  -- the seq of each action that a person must decide on
    answer_seq integer,
    metadata jsonb NOT NULL,
    webhook text,
    idempotency_key text,
    fingerprint bytea,  -- of the request that came with that key
    redacted boolean NOT NULL DEFAULT false,
    created_at timestamptz NOT NULL,
    due_at timestamptz NOT NULL,  -- when it entered its state, or later if it is queued and must wait
    offered_at timestamptz NOT NULL,  -- when it was last published, or will be due if it has not been
    finished_at timestamptz,
    CONSTRAINT only_the_dead_have_a_reason CHECK ((state = 'dead') = (reason IS NOT NULL)),
    CONSTRAINT only_success_has_an_answer CHECK ((state = 'succeeded') = (answer_seq IS NOT NULL)),
    CONSTRAINT only_the_running_are_held CHECK ((state = 'running') = (holder IS NOT NULL)),
    CONSTRAINT only_the_finished_have_an_end CHECK ((state >= 'succeeded') = (finished_at IS NOT NULL))
) WITH (fillfactor = 80, autovacuum_vacuum_scale_factor = 0.02);
-- By default, a value that the planner's sample happens to hold passes for a hundredth of all runs, and is then sought
-- among them all by age.
ALTER TABLE errands.runs ALTER metadata SET STATISTICS 1000;

CREATE UNIQUE INDEX runs_once ON errands.runs (idempotency_key, coalesce(tenant, '')) WHERE idempotency_key IS NOT NULL;
CREATE INDEX runs_by_state ON errands.runs (state, created_at, id);
CREATE INDEX runs_by_agent ON errands.runs (agent, state, created_at, id);
CREATE INDEX runs_by_tenant ON errands.runs (tenant, state, created_at, id) WHERE tenant IS NOT NULL;
CREATE INDEX runs_by_metadata ON errands.runs USING gin (metadata jsonb_path_ops) WHERE metadata <> '{}';
-- A batch is large and all of one age, so a search by age alone would read every newer run before it met the first.
CREATE INDEX runs_by_batch ON errands.runs (left(metadata ->> 'batch', 100), state, created_at, id)
    WHERE metadata ->> 'batch' IS NOT NULL;
CREATE INDEX runs_queued ON errands.runs (agent, rank, offered_at) INCLUDE (priority, due_at) WHERE state = 'queued';
CREATE INDEX runs_held ON errands.runs (holder) WHERE holder IS NOT NULL;
CREATE INDEX runs_cancelling ON errands.runs (holder) WHERE cancel IS NOT NULL;
CREATE INDEX runs_dead ON errands.runs (reason, created_at, id) INCLUDE (agent, finished_at) WHERE reason IS NOT NULL;

-- `body` is text because jsonb would reorder keys and refuse a NUL, and a block must be replayed as it came.
CREATE TABLE errands.steps (
    run_id uuid NOT NULL,
    at timestamptz NOT NULL,
    seq integer NOT NULL,
    turn integer NOT NULL,
    kind errands.kind NOT NULL,
    is_error boolean,
    tool_use_id text,
    tool text,
    salt bytea,
    digest bytea NOT NULL,
    hash bytea NOT NULL,
    body text,
    PRIMARY KEY (run_id, seq)
);
ALTER TABLE errands.steps ALTER body SET STORAGE MAIN;
DO $$ BEGIN
    ALTER TABLE errands.steps ALTER body SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN NULL;
END $$;

CREATE FUNCTION errands.guard_steps() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    blanked errands.steps := OLD;
BEGIN
    blanked.body := NULL;
    blanked.salt := NULL;
    IF TG_OP = 'DELETE' AND NOT EXISTS (SELECT FROM errands.runs WHERE id = OLD.run_id) THEN
        RETURN OLD;
    ELSIF TG_OP = 'UPDATE' AND NEW IS NOT DISTINCT FROM blanked
        AND (SELECT redacted FROM errands.runs WHERE id = OLD.run_id) THEN
        RETURN NEW;
    END IF;
    RAISE EXCEPTION 'steps are append-only' USING HINT = 'To erase the content of a run, use errands redact.';
END $$;
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE ON errands.steps FOR EACH ROW EXECUTE FUNCTION errands.guard_steps();
CREATE TRIGGER never_emptied BEFORE TRUNCATE ON errands.steps EXECUTE FUNCTION errands.guard_steps();

-- Appending the step that records a redaction is what erases the run's content, so neither happens alone.
CREATE FUNCTION errands.redact() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE errands.runs SET redacted = true, metadata = '{}', detail = NULL, fingerprint = NULL WHERE id = NEW.run_id;
    UPDATE errands.steps SET body = NULL, salt = NULL WHERE run_id = NEW.run_id AND seq < NEW.seq;
    UPDATE errands.deliveries
    SET run = run || '{"redacted": true, "metadata": {}, "detail": null, "fingerprint": null}'
    WHERE run_id = NEW.run_id;
    RETURN NULL;
END $$;
CREATE TRIGGER redaction AFTER INSERT ON errands.steps FOR EACH ROW
WHEN (NEW.kind = 'event' AND starts_with(NEW.body, '{"type":"redact",')) EXECUTE FUNCTION errands.redact();

-- Each distinct system prompt and tool list, under its SHA-256.
CREATE TABLE errands.versions (digest text PRIMARY KEY, body text NOT NULL);

CREATE TABLE errands.workers (
    id text PRIMARY KEY,
    agents text[] NOT NULL,
    slots integer NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    unbroken_since timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL
);

CREATE TABLE errands.pauses (
    agent text NOT NULL,
    cause text NOT NULL,
    detail text NOT NULL,
    since timestamptz NOT NULL DEFAULT now(),
    probed_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (agent, cause)
);

-- What people did that belongs in no run's trail: pausing or resuming an agent, and retrying a webhook.
CREATE TABLE errands.interventions (
    at timestamptz NOT NULL DEFAULT now(),
    action text NOT NULL,
    subject text NOT NULL,
    key text NOT NULL,
    actor text,
    note text
);
CREATE INDEX interventions_by_age ON errands.interventions (at);

-- Totals by the hour. Writers pick a shard by connection, so that they seldom wait for each other's commits.
CREATE TABLE errands.activity (
    hour timestamptz NOT NULL,
    agent text NOT NULL,
    shard integer NOT NULL,
    cost_usd double precision NOT NULL,
    succeeded integer NOT NULL,
    dead integer NOT NULL,
    cancelled integer NOT NULL,
    PRIMARY KEY (hour, agent, shard)
) WITH (fillfactor = 50);

-- Webhooks that have not got through yet. `run` is the row of the run as it was; `due_at` is null once given up.
CREATE TABLE errands.deliveries (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    run_id uuid NOT NULL REFERENCES errands.runs ON DELETE CASCADE,
    webhook text NOT NULL,
    run jsonb NOT NULL,
    attempts integer NOT NULL DEFAULT 0,
    error text,
    created_at timestamptz NOT NULL DEFAULT now(),
    due_at timestamptz DEFAULT now()
);
CREATE INDEX deliveries_due ON errands.deliveries (webhook, due_at);
CREATE INDEX deliveries_by_run ON errands.deliveries (run_id);

CREATE TABLE errands.keys (
    name text NOT NULL,
    digest bytea PRIMARY KEY,
    role text NOT NULL,
    tenant text,
    agents text[] NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    revoked_at timestamptz
);
CREATE UNIQUE INDEX keys_in_use ON errands.keys (name) WHERE revoked_at IS NULL;

-- Rows as Errands sends them. They are types of their own so that a new column does not break older code.
CREATE TYPE errands.new_run AS (
    id uuid, agent text, tenant text, priority errands.priority, rank smallint, seq integer, hash bytea, seal bytea,
    model text, limits jsonb, metadata jsonb, webhook text, idempotency_key text, fingerprint bytea,
    created_at timestamptz, not_before timestamptz
);
CREATE TYPE errands.new_step AS (
    run_id uuid, at timestamptz, seq integer, turn integer, kind errands.kind, is_error boolean,
    tool_use_id text, tool text, salt bytea, digest bytea, hash bytea, body text
);

-- What a write does to its run. With a null `state`, a null in the columns after it leaves that column as it is.
CREATE TYPE errands.write AS (
    id uuid, after_seq integer, unless_cancelling boolean, seq integer, hash bytea, seal bytea, turns integer,
    input_tokens bigint, output_tokens bigint, cache_read_tokens bigint, cache_write_tokens bigint,
    cost_usd double precision,
    state errands.state, reason text, detail text, holder text, pending integer[], model text, limits jsonb,
    rank smallint, delay double precision
);

-- The one way that a run moves on: its new steps, its state, its totals and its webhook, in one statement for many
-- runs. A write applies only if the run still ends where the writer thinks, and that one test is the fence, since
-- every claim and takeover is itself a step. `ids` and `writes` come sorted, so that rows are locked in one order.
--
-- It is a function so that it can fix its plan: one made while the tables are small would go on scanning them.
CREATE FUNCTION errands.append(ids uuid[], writes errands.write[], new_steps errands.new_step[])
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
            answer_seq = CASE WHEN w.state = 'succeeded' THEN w.seq ELSE run.answer_seq END,
            due_at = CASE WHEN w.state IS NULL THEN run.due_at ELSE now() + w.delay * interval '1 second' END,
            offered_at = CASE WHEN w.state IS NULL THEN run.offered_at ELSE now() + w.delay * interval '1 second' END,
            finished_at = CASE WHEN w.state IS NULL THEN run.finished_at WHEN w.state >= 'succeeded' THEN now() END
        FROM unnest(writes) AS w
        WHERE run.id = w.id AND run.id = ANY (ids) AND run.seq = w.after_seq
            AND NOT (w.unless_cancelling AND run.cancel IS NOT NULL)
        RETURNING run.id, run.agent, run.cancel, run.offered_at, w.cost_usd AS spent, w.state AS entered,
            CASE WHEN run.webhook IS NOT NULL AND w.state >= 'waiting' THEN to_jsonb(run) END AS news
    ), stepped AS (
        INSERT INTO errands.steps (run_id, at, seq, turn, kind, is_error, tool_use_id, tool, salt, digest, hash, body)
        SELECT * FROM unnest(new_steps) AS step WHERE step.run_id IN (SELECT id FROM written)
    ), announced AS (
        INSERT INTO errands.deliveries (run_id, webhook, run)
        SELECT id, news ->> 'webhook', news FROM written WHERE news IS NOT NULL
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
