-- A database of the first release. Every later release must carry it on, so it is never made again.

SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET client_min_messages = warning;

CREATE SCHEMA errands;

CREATE TYPE errands.kind AS ENUM (
    'goal',
    'thought',
    'action',
    'observation',
    'answer',
    'event'
);

CREATE TYPE errands.priority AS ENUM (
    'high',
    'normal',
    'low'
);

CREATE TYPE errands.new_run AS (
	id uuid,
	agent text,
	tenant text,
	priority errands.priority,
	rank smallint,
	seq integer,
	hash bytea,
	seal bytea,
	model text,
	limits jsonb,
	metadata jsonb,
	webhook text,
	idempotency_key text,
	fingerprint bytea,
	created_at timestamp with time zone,
	not_before timestamp with time zone
);

CREATE TYPE errands.new_step AS (
	run_id uuid,
	at timestamp with time zone,
	seq integer,
	turn integer,
	kind errands.kind,
	is_error boolean,
	tool_use_id text,
	tool text,
	salt bytea,
	digest bytea,
	hash bytea,
	body text
);

CREATE TYPE errands.state AS ENUM (
    'queued',
    'running',
    'waiting',
    'succeeded',
    'dead',
    'cancelled'
);

CREATE TYPE errands.write AS (
	id uuid,
	after_seq integer,
	unless_cancelling boolean,
	seq integer,
	hash bytea,
	seal bytea,
	turns integer,
	input_tokens bigint,
	output_tokens bigint,
	cache_read_tokens bigint,
	cache_write_tokens bigint,
	cost_usd double precision,
	state errands.state,
	reason text,
	detail text,
	holder text,
	pending integer[],
	model text,
	limits jsonb,
	rank smallint,
	delay double precision
);

CREATE FUNCTION errands.append(ids uuid[], writes errands.write[], new_steps errands.new_step[]) RETURNS TABLE(id uuid, cancel jsonb, paused boolean, offered_at timestamp with time zone)
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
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

CREATE FUNCTION errands.guard_steps() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION errands.redact() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    UPDATE errands.runs SET redacted = true, metadata = '{}', detail = NULL, fingerprint = NULL WHERE id = NEW.run_id;
    UPDATE errands.steps SET body = NULL, salt = NULL WHERE run_id = NEW.run_id AND seq < NEW.seq;
    UPDATE errands.deliveries
    SET run = run || '{"redacted": true, "metadata": {}, "detail": null, "fingerprint": null}'
    WHERE run_id = NEW.run_id;
    RETURN NULL;
END $$;

CREATE TABLE errands.activity (
    hour timestamp with time zone NOT NULL,
    agent text NOT NULL,
    shard integer NOT NULL,
    cost_usd double precision NOT NULL,
    succeeded integer NOT NULL,
    dead integer NOT NULL,
    cancelled integer NOT NULL
)
WITH (fillfactor='50');

CREATE TABLE errands.alembic_version (
    version_num character varying(32) NOT NULL
);

CREATE TABLE errands.compatibility (
    oldest_code integer NOT NULL
);

CREATE TABLE errands.deliveries (
    id uuid DEFAULT gen_random_uuid() NOT NULL,
    run_id uuid NOT NULL,
    webhook text NOT NULL,
    run jsonb NOT NULL,
    attempts integer DEFAULT 0 NOT NULL,
    error text,
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    due_at timestamp with time zone DEFAULT now()
);

CREATE TABLE errands.interventions (
    at timestamp with time zone DEFAULT now() NOT NULL,
    action text NOT NULL,
    subject text NOT NULL,
    key text NOT NULL,
    actor text,
    note text
);

CREATE TABLE errands.keys (
    name text NOT NULL,
    digest bytea NOT NULL,
    role text NOT NULL,
    tenant text,
    agents text[] NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    revoked_at timestamp with time zone
);

CREATE TABLE errands.pauses (
    agent text NOT NULL,
    cause text NOT NULL,
    detail text NOT NULL,
    since timestamp with time zone DEFAULT now() NOT NULL,
    probed_at timestamp with time zone DEFAULT now() NOT NULL
);

CREATE TABLE errands.runs (
    id uuid NOT NULL,
    agent text NOT NULL,
    tenant text,
    priority errands.priority NOT NULL,
    rank smallint NOT NULL,
    state errands.state DEFAULT 'queued'::errands.state NOT NULL,
    reason text,
    detail text,
    holder text,
    cancel jsonb,
    seq integer NOT NULL,
    hash bytea NOT NULL,
    seal bytea,
    turns integer DEFAULT 0 NOT NULL,
    model text NOT NULL,
    limits jsonb NOT NULL,
    input_tokens bigint DEFAULT 0 NOT NULL,
    output_tokens bigint DEFAULT 0 NOT NULL,
    cache_read_tokens bigint DEFAULT 0 NOT NULL,
    cache_write_tokens bigint DEFAULT 0 NOT NULL,
    cost_usd double precision DEFAULT 0 NOT NULL,
    pending integer[],
    answer_seq integer,
    metadata jsonb NOT NULL,
    webhook text,
    idempotency_key text,
    fingerprint bytea,
    redacted boolean DEFAULT false NOT NULL,
    created_at timestamp with time zone NOT NULL,
    due_at timestamp with time zone NOT NULL,
    offered_at timestamp with time zone NOT NULL,
    finished_at timestamp with time zone,
    CONSTRAINT only_success_has_an_answer CHECK (((state = 'succeeded'::errands.state) = (answer_seq IS NOT NULL))),
    CONSTRAINT only_the_dead_have_a_reason CHECK (((state = 'dead'::errands.state) = (reason IS NOT NULL))),
    CONSTRAINT only_the_finished_have_an_end CHECK (((state >= 'succeeded'::errands.state) = (finished_at IS NOT NULL))),
    CONSTRAINT only_the_running_are_held CHECK (((state = 'running'::errands.state) = (holder IS NOT NULL)))
)
WITH (fillfactor='80', autovacuum_vacuum_scale_factor='0.02');
ALTER TABLE ONLY errands.runs ALTER COLUMN metadata SET STATISTICS 1000;

CREATE TABLE errands.steps (
    run_id uuid NOT NULL,
    at timestamp with time zone NOT NULL,
    seq integer NOT NULL,
    turn integer NOT NULL,
    kind errands.kind NOT NULL,
    is_error boolean,
    tool_use_id text,
    tool text,
    salt bytea,
    digest bytea NOT NULL,
    hash bytea NOT NULL,
    body text
);
ALTER TABLE ONLY errands.steps ALTER COLUMN body SET STORAGE MAIN;

CREATE TABLE errands.versions (
    digest text NOT NULL,
    body text NOT NULL
);

CREATE TABLE errands.workers (
    id text NOT NULL,
    agents text[] NOT NULL,
    slots integer NOT NULL,
    started_at timestamp with time zone DEFAULT now() NOT NULL,
    unbroken_since timestamp with time zone DEFAULT now() NOT NULL,
    expires_at timestamp with time zone NOT NULL
);

COPY errands.activity (hour, agent, shard, cost_usd, succeeded, dead, cancelled) FROM stdin;
2027-01-05 18:00:00+00	default	10	0.003346	1	0	1
2027-01-05 18:00:00+00	default	9	0.005058	1	2	0
\.

COPY errands.alembic_version (version_num) FROM stdin;
0001
\.

COPY errands.compatibility (oldest_code) FROM stdin;
1
\.

COPY errands.deliveries (id, run_id, webhook, run, attempts, error, created_at, due_at) FROM stdin;
f18153cd-5dee-4ae6-8449-05b24d08fa44	01a2e725-0850-7c05-8850-85c0c97e2b75	billing	{"id": "01a2e725-0850-7c05-8850-85c0c97e2b75", "seq": 11, "hash": "\\\\x973e2743752abf36ddca7d48472f6935b89543d3b5cfe7c612f5fa89498b83bc", "rank": 6, "seal": "\\\\x66b4c8962273a4675c1be464c9400a5a88a7d475463e59b16437549b0fa92cdc", "agent": "default", "model": "claude-sonnet-5-6", "state": "succeeded", "turns": 2, "cancel": null, "detail": null, "due_at": "2027-01-05T18:38:13.891237+00:00", "holder": null, "limits": {"max_turns": 30, "max_repeats": 10, "max_seconds": 3600, "max_cost_usd": 5.0}, "reason": null, "tenant": "shop", "pending": null, "webhook": "billing", "cost_usd": 0.0015660000000000001, "metadata": {"order": 7}, "priority": "normal", "redacted": false, "answer_seq": 11, "created_at": "2027-01-05T18:38:13.584414+00:00", "offered_at": "2027-01-05T18:38:13.891237+00:00", "fingerprint": "\\\\x640de7a8ef26922f8f91969d16c63297888fbd35a2b03ab6046ce5fc7341231c", "finished_at": "2027-01-05T18:38:13.891237+00:00", "input_tokens": 473, "output_tokens": 62, "idempotency_key": "order 7", "cache_read_tokens": 0, "cache_write_tokens": 0}	1	HTTP 503	2027-01-05 18:38:13.891237+00	2025-01-01 00:00:00+00
\.

COPY errands.interventions (at, action, subject, key, actor, note) FROM stdin;
\.

COPY errands.keys (name, digest, role, tenant, agents, created_at, revoked_at) FROM stdin;
operator	\\x735a70789a1258304c2c08b92046222eca94aaed3e837eb8c048500b7796a138	operator	\N	{}	2027-01-05 18:38:00.494203+00	\N
\.

COPY errands.pauses (agent, cause, detail, since, probed_at) FROM stdin;
\.

COPY errands.runs (id, agent, tenant, priority, rank, state, reason, detail, holder, cancel, seq, hash, seal, turns, model, limits, input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, cost_usd, pending, answer_seq, metadata, webhook, idempotency_key, fingerprint, redacted, created_at, due_at, offered_at, finished_at) FROM stdin;
01a2e725-0b29-71f0-9e32-d674923e8856	default	\N	normal	6	cancelled	\N	\N	\N	\N	9	\\x551fa18fbb16ba04d973c765e4e3301a945826d797eeaea5af82253b20ded037	\\xa5a591d4db8cae81469493b38f7dd7f66ced5fa07e76ed34946e502c35ea72da	1	claude-sonnet-5-6	{"max_turns": 30, "max_repeats": 10, "max_seconds": 3600, "max_cost_usd": 5.0}	173	54	0	0	0.000886	\N	\N	{}	\N	a31c80eb-5d95-4f93-b22b-3b61997a31cb	\\x5a17bc5a526011f9a4b2bd98d0db7bf393e220e9676b488a0d3ff311196da7f4	f	2027-01-05 18:38:14.313548+00	2025-01-01 00:00:00+00	2025-01-01 00:00:00+00	2027-01-05 18:38:14.39829+00
01a2e725-0850-7c05-8850-85c0c97e2b75	default	shop	normal	6	succeeded	\N	\N	\N	\N	11	\\x973e2743752abf36ddca7d48472f6935b89543d3b5cfe7c612f5fa89498b83bc	\\x66b4c8962273a4675c1be464c9400a5a88a7d475463e59b16437549b0fa92cdc	2	claude-sonnet-5-6	{"max_turns": 30, "max_repeats": 10, "max_seconds": 3600, "max_cost_usd": 5.0}	473	62	0	0	0.0015660000000000001	\N	11	{"order": 7}	billing	order 7	\\x640de7a8ef26922f8f91969d16c63297888fbd35a2b03ab6046ce5fc7341231c	f	2027-01-05 18:38:13.584414+00	2025-01-01 00:00:00+00	2025-01-01 00:00:00+00	2027-01-05 18:38:13.891237+00
01a2e725-09d5-7b9d-ba9c-b4102674f621	default	\N	normal	6	succeeded	\N	\N	\N	\N	11	\\xe0f1a066c742cbe8d36e470bc9c9cf0c960955dab0ca4bbb1fd5c3b508ba8298	\\x9e4268baebb70864630ef7c0e2c88c345ba1e74407ec68ec318695a407aad321	2	claude-sonnet-5-6	{"max_turns": 30, "max_repeats": 10, "max_seconds": 3600, "max_cost_usd": 5.0}	431	62	0	0	0.0014819999999999998	\N	10	{}	\N	21741a6c-f1b6-4d9b-9d53-6d2f344663b7	\N	t	2027-01-05 18:38:13.973569+00	2025-01-01 00:00:00+00	2025-01-01 00:00:00+00	2027-01-05 18:38:14.207175+00
01a2e725-0b97-751e-b847-83df03a941be	default	\N	normal	6	dead	max_turns	it had no answer after turn 1, its last	\N	\N	9	\\x67e4470ec92ac80d8b7df548d95973679c554f536c401aec98fb65356675c117	\\x4938adfeb1ef7a0bd56fbb6c5372fb76a0c763aca500ea2bf7e9364caa6f3c12	1	claude-sonnet-5-6	{"max_turns": 1, "max_repeats": 10, "max_seconds": 3600, "max_cost_usd": 5.0}	172	54	0	0	0.000884	{}	\N	{}	\N	de92a92b-be5a-46e4-8edb-eb3c0607e4c3	\\x2a0c01572c7b123198ca52374efdcce9d0c536e20284ebdddbfd38f170db7549	f	2027-01-05 18:38:14.42312+00	2025-01-01 00:00:00+00	2025-01-01 00:00:00+00	2027-01-05 18:38:14.484788+00
01a2e725-0be9-721b-a143-af833c43bd88	default	\N	normal	6	waiting	\N	\N	\N	\N	8	\\x52c9a9d46ce42f3074a6d354b0a86ca9d5e50f9e63e978d1b4dc524343ce930e	\\xec6b7ee3793ba6258f65d5628880593c3963f0906eb16e87e149f5d2ea137839	1	claude-sonnet-5-6	{"max_turns": 30, "max_repeats": 10, "max_seconds": 3600, "max_cost_usd": 5.0}	172	54	0	0	0.000884	{7}	\N	{}	\N	32f090e1-e3a1-4a32-bf85-3778bd916d27	\\x54ceeb7fd72e8a40179e7711cff1d95c7758b392aa84810d3ac4a7884b68a8ba	f	2027-01-05 18:38:14.50499+00	2025-01-01 00:00:00+00	2025-01-01 00:00:00+00	\N
01a2e725-0ce9-7782-92e7-bff183b57b76	default	\N	normal	0	running	\N	\N	worker:24602:e2c3a3	\N	11	\\x4f6974d2f3d9925349f0fbe863213d2c3193b019f13402e1d659840b9a44542f	\\xe8e7cb54e7c5cfb5229d65b5938c56990d2bf5ab52131c3421ed4c12f464742d	1	claude-sonnet-5-6	{"max_turns": 30, "max_repeats": 10, "max_seconds": 3600, "max_cost_usd": 5.0}	174	55	0	0	0.000898	\N	\N	{}	\N	fa33627c-46cc-4f72-b23c-f37e5a95f2cc	\\x65db3a04c4fc6793b8a0c9e0f11d3faf2dcb2fea4b11ee6dc2ee7d90411cc20d	f	2027-01-05 18:38:14.761219+00	2025-01-01 00:00:00+00	2025-01-01 00:00:00+00	\N
01a2e725-0c39-7c55-a2e2-a056e5487ed8	default	\N	normal	0	dead	unknown_outcome	nobody saw whether a call to `send` took effect	\N	\N	13	\\x7c3ed2bbf781488860d20cef1350e57ff935cd53d97e5992b9739c287fe61c11	\\x8a5155298af10eae0e6433a99449bcd404d77fdaf21c42522c974b96f8bf045c	1	claude-sonnet-5-6	{"max_turns": 30, "max_repeats": 10, "max_seconds": 3600, "max_cost_usd": 5.0}	173	55	0	0	0.000896	{7}	\N	{}	\N	a8019245-0cfa-4d0a-95e5-cb8daaf6edfb	\\xd946f587c95f216a7a32b4f571b57a14aa47e3df07e8997b4a682523219c0c4a	f	2027-01-05 18:38:14.584991+00	2025-01-01 00:00:00+00	2025-01-01 00:00:00+00	2027-01-05 18:38:14.738502+00
01a2e725-0d76-7a91-a9ed-dea505d605ab	default	\N	normal	6	running	\N	\N	worker:24602:e2c3a3	\N	7	\\x719fa3c10c8f6e9dff2f7d56859a31b8f883b825594df542c7a284b22d7414a8	\\x730a1ef40101b673df60dea245c1685985bc8b310d7158bbff27439ec0996033	1	claude-sonnet-5-6	{"max_turns": 30, "max_repeats": 10, "max_seconds": 3600, "max_cost_usd": 5.0}	174	56	0	0	0.000908	\N	\N	{}	\N	28a9bbcb-8b91-453e-a5dc-8ec52bbff802	\\xc8af1c9d2e1a49954775e2ad2eb6438c5dd8b7683b5d9fc84853768c775b0cd2	f	2027-01-05 18:38:14.902847+00	2025-01-01 00:00:00+00	2025-01-01 00:00:00+00	\N
01a2e725-0e49-7253-90c0-b01a2917e2f6	default	\N	low	9	queued	\N	\N	\N	\N	2	\\x5a8e682d69cc2782dcf90c4eef313df43096936d8c5f6fd9ebcb59c76c7ace24	\\xe7d7d6996f6a0a4dd2dedb864e31ae42a733e238f6c5d3df3223370b983cf2b5	0	claude-sonnet-5-6	{"max_turns": 30, "max_repeats": 10, "max_seconds": 3600, "max_cost_usd": 5.0}	0	0	0	0	0	\N	\N	{}	\N	a7576fa3-c0d6-4016-ad47-bc4ba58c84d2	\\xd764df2f9e8433a147f18df5ab96400c2a5aef6e489f9a61b8db64cd2d9a4626	f	2027-01-05 18:38:15.113682+00	2025-01-01 00:00:00+00	2025-01-01 00:00:00+00	\N
\.

COPY errands.steps (run_id, at, seq, turn, kind, is_error, tool_use_id, tool, salt, digest, hash, body) FROM stdin;
01a2e725-0850-7c05-8850-85c0c97e2b75	2027-01-05 18:38:13.584414+00	1	0	goal	\N	\N	\N	\\x9f8dfe8399eb6f02d59ce97bbb7f1006	\\x7228ad69a1f42f67b5f4b26bbf9ab262db8480fad126dafe17cab706d08f1cb5	\\xa1134dbbfe42a20d9a44f250a980e72b249478b2fb60ae1b0427380cd303fc0d	{"type":"text","text":"weigh a box"}
01a2e725-0850-7c05-8850-85c0c97e2b75	2027-01-05 18:38:13.584446+00	2	0	event	\N	\N	\N	\\xeed4be826c49c0b87af00f7fd8c472fd	\\xb1a2a90b5d0946dac823b9a67b1c3714542fa8051080a11729791e0ed065ce40	\\x9eaaaca69b064285a23a382a0c5c26e35d7ca4dc40e521a3f90fbb3ccdf15e15	{"type":"submit","by":"operator","agent":"default","tenant":"shop","limits":{"max_turns":30,"max_cost_usd":5.0,"max_seconds":3600,"max_repeats":10}}
01a2e725-0850-7c05-8850-85c0c97e2b75	2027-01-05 18:38:13.58448+00	3	0	event	\N	\N	\N	\\xc26ca10ebe20e580f115caed54659ed8	\\x37beb4f2631833259bc3b6ea54100135a1841f7893b271cc54dc4fdaebc2dc50	\\x6c59221aa1ecf5dbada72da9f37f79558653530fd7dbcfc546548b09f6cf7a87	{"type":"attachment","block":{"type":"document","source":{"type":"text","media_type":"text/plain","data":"Fragile."}}}
01a2e725-0850-7c05-8850-85c0c97e2b75	2027-01-05 18:38:13.709268+00	4	0	event	\N	\N	\N	\\x332dc520c2b79dd2e3e1cf80f4d59825	\\xedaa3f48e530d25f603ecda88171cb074c8293b68adcf161d6ce3f6e62c02ddf	\\xe14aae9cb0207e009e299bfb5d9888b90f3e6f893a0b12bf735188a6fd09bedf	{"type":"claim","worker":"worker:24602:e2c3a3"}
01a2e725-0850-7c05-8850-85c0c97e2b75	2027-01-05 18:38:13.834755+00	5	0	event	\N	\N	\N	\\x1a79ec398dd11a90dee8f4454ebfdae8	\\xf3a34a317b63d5f25a9faff26b67806aae18d092ecacbc8d982ca1b78b1390f1	\\x7b97f13191d75ac53ce3576905db42d5c1ae659b9a4ed97f398aad72a1cc4981	{"type":"version","model":"claude-sonnet-5-6","digest":"6cd199dde7eb607dd32574128b844a13cfcc9dbf24013d23435486d9c20c807d"}
01a2e725-0850-7c05-8850-85c0c97e2b75	2027-01-05 18:38:13.834877+00	6	1	event	\N	\N	\N	\\x82eaff19d415715879cef61669d839a2	\\x3ce27a28108869be57d354f69878fc3210c3533c8cf83d2c5a67549fae1c2aee	\\xa21b3551eba823abd4a6e95be4045bda2c426be8de4dc3093944365896574890	{"type":"reply","stop_reason":"tool_use","request_id":"req_6eeead81b9846d3617b06c7c","usage":{"input_tokens":194,"output_tokens":54,"cache_read_tokens":0,"cache_write_tokens":0,"cost_usd":0.000928},"seconds":0.059,"seconds_worked":0.126}
01a2e725-0850-7c05-8850-85c0c97e2b75	2027-01-05 18:38:13.835152+00	7	1	thought	\N	\N	\N	\\x9bb55871c67984e22bef62f83c86b952	\\x0cd45b716b6a782d20e646926672a36c65c4b6851ccf151590f5497216fe1e6c	\\x00472f004ef408596a076e140c63b9218b8ea555746bfc6c34c800f8e98e05d1	{"type":"thinking","thinking":"One call will do.","signature":"c08fa36760fe30a9243c171dc5bc8e6e108e4feae906e98efbf427c27ebd93ee"}
01a2e725-0850-7c05-8850-85c0c97e2b75	2027-01-05 18:38:13.835172+00	8	1	action	\N	toolu_weigh	weigh	\\xa4cfaca9100c8a30f73c5c30d565b3b4	\\x213268919b3b0cc19856cc3ceed074b8fda19c24bf4dfda3d556014d49c2c00f	\\xd54d9782838bbc2f0e77404398e77cc5b82225b75312e6b0892cc32e1854571e	{"type":"tool_use","name":"weigh","id":"toolu_weigh","input":{"parcel":"a box"}}
01a2e725-0850-7c05-8850-85c0c97e2b75	2027-01-05 18:38:13.861454+00	9	1	observation	f	toolu_weigh	weigh	\\x7393c28d397de79e04ce9b72696e1168	\\xea5f0458910868feee725822645bfc829fd8a62298f1e27a1548390287062a06	\\x5c89ff29f333194ee56576170b941d3a88dd85621dedae9b818cf516ba84c73d	{"type":"tool_result","tool_use_id":"toolu_weigh","content":"2 kg"}
01a2e725-0850-7c05-8850-85c0c97e2b75	2027-01-05 18:38:13.890214+00	10	2	event	\N	\N	\N	\\xaadcfb66263a7d957603ed1fbbc1adfa	\\x59ec1b8d7f1f6f91e0033c1274a6bda6a5cc44ca041d6c18e9f195db97e92808	\\xae84d12f32e17ea072332858805c153ef3ca40f1f30f285afd1490c788ca17c7	{"type":"reply","stop_reason":"end_turn","request_id":"req_fb9889a6947598c217d79ab2","usage":{"input_tokens":279,"output_tokens":8,"cache_read_tokens":0,"cache_write_tokens":0,"cost_usd":0.000638},"seconds":0.017,"seconds_worked":0.181}
01a2e725-0850-7c05-8850-85c0c97e2b75	2027-01-05 18:38:13.890092+00	11	2	answer	\N	\N	\N	\\xcc308afbf0a4213f01d8436845f017f3	\\x971999be886d86495d11fd68c50259b7831c783392a48db0e321b9e70c984fb2	\\x973e2743752abf36ddca7d48472f6935b89543d3b5cfe7c612f5fa89498b83bc	{"blocks":[{"type":"text","text":"2 kg"}]}
01a2e725-09d5-7b9d-ba9c-b4102674f621	2027-01-05 18:38:14.262515+00	11	2	event	\N	\N	\N	\\xafe88fd38dabbd0878625894307f8cb4	\\x3d29f76804398fa8f0e7d1fb262d9309493c6022ec92d3084c7023bac819e813	\\xe0f1a066c742cbe8d36e470bc9c9cf0c960955dab0ca4bbb1fd5c3b508ba8298	{"type":"redact","by":"operator","events":[{"seq":2,"type":"submit","by":"operator"},{"seq":3,"type":"claim"},{"seq":4,"type":"version","model":"claude-sonnet-5-6","digest":"6cd199dde7eb607dd32574128b844a13cfcc9dbf24013d23435486d9c20c807d"},{"seq":5,"type":"reply","usage":{"input_tokens":173,"output_tokens":54,"cache_read_tokens":0,"cache_write_tokens":0,"cost_usd":0.000886}},{"seq":9,"type":"reply","usage":{"input_tokens":258,"output_tokens":8,"cache_read_tokens":0,"cache_write_tokens":0,"cost_usd":0.000596}}]}
01a2e725-09d5-7b9d-ba9c-b4102674f621	2027-01-05 18:38:13.973569+00	1	0	goal	\N	\N	\N	\N	\\x1daebc9af237ef5ebc3016ab9e9d119bb3354ff164c5c0e6c7ad1d328b7b4d0b	\\x7a7ccf29f7d3250dbd775531176a7e4fcfa7419e446c59c4ef22ce9fb47e1030	\N
01a2e725-09d5-7b9d-ba9c-b4102674f621	2027-01-05 18:38:13.973593+00	2	0	event	\N	\N	\N	\N	\\xa34634b0e6b72db5e22d313e4644ff4fd5035ca9e09b0d8b963cd2af0809c4e4	\\xda134efe8be2ea13e94da8154e185c59f37266f1fca1c5cf75e5f6a9758a5cbb	\N
01a2e725-09d5-7b9d-ba9c-b4102674f621	2027-01-05 18:38:14.125004+00	3	0	event	\N	\N	\N	\N	\\xc310ff04b25efc1ec706021a5ffc9afd8b9d31ea0882e3286fb1801dca48180e	\\x2bc0dc52b0adeb26b8228c86f94f569a91ae7670c1bbece2aa7161597bb93950	\N
01a2e725-09d5-7b9d-ba9c-b4102674f621	2027-01-05 18:38:14.149129+00	4	0	event	\N	\N	\N	\N	\\xb69870266ac7f9696df6f4d4e110ef369279de4d5b420bcee4201009b925ae00	\\x6500637d04b39f45c6075f03238bd6155e74548e7eb7a4e24f67baf4e662333f	\N
01a2e725-09d5-7b9d-ba9c-b4102674f621	2027-01-05 18:38:14.149211+00	5	1	event	\N	\N	\N	\N	\\x5e7bdf5e1d59d31aedd9e72cfd91a1ba3e45ddecd44b4d8475864ec204c9723f	\\x4b1693e3fe2c7b4952e002ad12352c3a9f90cf8c00ed0b867d2ed462c1d9811e	\N
01a2e725-09d5-7b9d-ba9c-b4102674f621	2027-01-05 18:38:14.149363+00	6	1	thought	\N	\N	\N	\N	\\x2930ef61de66da500b686f3760dbaf5cc9f4068be317d00457a95ce016d7ca95	\\xb6bcf7b2bebcbe3c97d1dfb08d68ddcd56179c105b8aeeea7d4c9dc79e52c978	\N
01a2e725-09d5-7b9d-ba9c-b4102674f621	2027-01-05 18:38:14.149372+00	7	1	action	\N	toolu_weigh	weigh	\N	\\xac0e1e812f041270ccfa978e97fe9d8f6adda254fe57d62fcddc0e3ae652e89d	\\x4297f1121454a0175cfb6b2b91bdd12632a474da5b08f37144419883b66dece4	\N
01a2e725-09d5-7b9d-ba9c-b4102674f621	2027-01-05 18:38:14.195423+00	8	1	observation	f	toolu_weigh	weigh	\N	\\x10ad71c0731de316b3c2448dcf903df3db5b123c67028a826699791de0b76de4	\\x23e437fdb1749a71b1738a28a4cd11d4d1ab742e831fe29faed201a91767376f	\N
01a2e725-09d5-7b9d-ba9c-b4102674f621	2027-01-05 18:38:14.206203+00	9	2	event	\N	\N	\N	\N	\\x16fd4bac7e830ef12750a7983f773e6094aa568788ce0a22de6afec47bb8159d	\\xad727e8f676c1f34ce408806f26dcb1fbf1ba031df8364338fea932a068bcfec	\N
01a2e725-09d5-7b9d-ba9c-b4102674f621	2027-01-05 18:38:14.20613+00	10	2	answer	\N	\N	\N	\N	\\x407636c7a173a9c941ae85c6340d9509f1ddf7059e37f383db7effc45094408f	\\x4d5a47a118ecdfc23a566888322ca204c92ecc1137c9597052a176e3a612014f	\N
01a2e725-0b29-71f0-9e32-d674923e8856	2027-01-05 18:38:14.313548+00	1	0	goal	\N	\N	\N	\\x65cdcf121ce6472b523a1a1103cbdfe8	\\x4f2363f4acf0dcd39405383cae5947259963fdc0759f381e1fbcbadbbd1b88a0	\\x0167bd794d1426d9a2713aeb1724ae8b2906ba37ca3759b9a1ded3c9940d350c	{"type":"text","text":"send a mistake"}
01a2e725-0b29-71f0-9e32-d674923e8856	2027-01-05 18:38:14.3136+00	2	0	event	\N	\N	\N	\\xe977e45bdd032740faf5607668007f78	\\x50ef0541acf299e448d485198f0cf8f39f28cf8772dd375b4597740f4bcec6d8	\\x7ef340d8e11448717471acb7e4b0f44e52ee66b81cb1f7947fdc48ab485e2e0a	{"type":"submit","by":"operator","agent":"default","limits":{"max_turns":30,"max_cost_usd":5.0,"max_seconds":3600,"max_repeats":10}}
01a2e725-0b29-71f0-9e32-d674923e8856	2027-01-05 18:38:14.337235+00	3	0	event	\N	\N	\N	\\x80378300c8690b9afe750d7b121b099a	\\xa6dab4ebee3c1134daca1dc9abf966967b3256281fded1e18cf7f6b53c13c02d	\\x5361fa70b75b364868bf7e14c524262bbd1317849f028f3c8a795fcca94bb64c	{"type":"claim","worker":"worker:24602:e2c3a3"}
01a2e725-0b29-71f0-9e32-d674923e8856	2027-01-05 18:38:14.358384+00	4	0	event	\N	\N	\N	\\x6e4ab5a247b687d57844868a523780b6	\\xef7c1df975cbfb4572a9c9231945ac49b58276ca5ff995b6c86e03284fb8b400	\\xa49848da98d4675588c7669146087cf362927fb431f0f0d76be960f3ff4abf55	{"type":"version","model":"claude-sonnet-5-6","digest":"6cd199dde7eb607dd32574128b844a13cfcc9dbf24013d23435486d9c20c807d"}
01a2e725-0b29-71f0-9e32-d674923e8856	2027-01-05 18:38:14.35845+00	5	1	event	\N	\N	\N	\\x367c63b2d36e9a536cbbeaa56864cf9b	\\x9cccecffc543f04fdc39f6baccb00ca970bd6a166618c0529a2b00dbe0eb3c10	\\x3a283143f1f5079b5a40d6852c3e1e3feb501f0c7b9f49f0331c37c5935f111f	{"type":"reply","stop_reason":"tool_use","request_id":"req_ceef625ca1632d4582e61b48","usage":{"input_tokens":173,"output_tokens":54,"cache_read_tokens":0,"cache_write_tokens":0,"cost_usd":0.000886},"seconds":0.012,"seconds_worked":0.021}
01a2e725-0b29-71f0-9e32-d674923e8856	2027-01-05 18:38:14.358594+00	6	1	thought	\N	\N	\N	\\x9fe4b2bcc40f994c72c304954f5981a9	\\x6eb0a11fc92a26c3df1805336cb3a4e701d5d7cb58137462d48e923d1b7f40ea	\\xd69891651b89f9031597c3ad0a2b46574232e4cc340aeccef52dcefd64ec9207	{"type":"thinking","thinking":"One call will do.","signature":"a178579a066e3e46c5ff7a22156f84342062462280c18de46a1168920eb38009"}
01a2e725-0b29-71f0-9e32-d674923e8856	2027-01-05 18:38:14.358602+00	7	1	action	\N	toolu_send	send	\\x331b36b17d88ab73b7c7498c6ba2e5ea	\\xd5983414400fe11e1d2e84da7063ebf824421a6bb317ec59175020d3e328b45e	\\x97a9b893e4e2dc6279be3dba05ada66db5ccc0dc12a53ad557145f51d5264659	{"type":"tool_use","name":"send","id":"toolu_send","input":{"parcel":"a mistake"}}
01a2e725-0b29-71f0-9e32-d674923e8856	2027-01-05 18:38:14.3673+00	8	1	event	\N	toolu_send	send	\\x91e94ec0f79d83033975b31a39794a3e	\\x394043d56f659ab16ff9a42a7a65ed7f5634e7b263b259bbcedcd6bd5abc9344	\\x243e3b6e5cb87f194d2f4b0354ae2cbb390c7708a646c0e0393c9a7b7fc67697	{"type":"approval_request","seconds_worked":0.03}
01a2e725-0b29-71f0-9e32-d674923e8856	2027-01-05 18:38:14.397414+00	9	1	event	\N	\N	\N	\\x7d5a7f9169d70b46dc2dbdd90e5d1b78	\\xeec7b2d13fc93ae3af976750d0a3095825e33f3f7dd2ebb360e18bb78255be06	\\x551fa18fbb16ba04d973c765e4e3301a945826d797eeaea5af82253b20ded037	{"type":"cancel","by":"operator","note":"Wrong address."}
01a2e725-0b97-751e-b847-83df03a941be	2027-01-05 18:38:14.42312+00	1	0	goal	\N	\N	\N	\\x9c6bcd33fece7f717b5446415ae16c19	\\x5811507be9ba68fec7f6bac78d01c95d9084881e0b9703b139aa14fbe58bb409	\\x931aea198a731cac9e1d31a1991194ec08f77d90f8c415088cccaef610b57f6f	{"type":"text","text":"weigh a crate"}
01a2e725-0b97-751e-b847-83df03a941be	2027-01-05 18:38:14.423146+00	2	0	event	\N	\N	\N	\\xd12696d569aa30c3a0945c8c1aaeae83	\\x9165d1eaf090a55d87f5338b68bffc259c6c3eac6183a9ade00465c5b17604d5	\\x79755f470db42d33ec879c5ec40371fe961dda8eb77375bb472edefe5e2a0272	{"type":"submit","by":"operator","agent":"default","limits":{"max_turns":1,"max_cost_usd":5.0,"max_seconds":3600,"max_repeats":10}}
01a2e725-0b97-751e-b847-83df03a941be	2027-01-05 18:38:14.449056+00	3	0	event	\N	\N	\N	\\xe7b7989cef1f54013303a70aefc7ba57	\\xdd8a92aa1c8945fa9670a88474e81bce85706ac23c8efe41567433a82f04ce0c	\\x31f217afa6bf4d8575209b37a079d00939b1542a89d9ce53b4238a232b8cd142	{"type":"claim","worker":"worker:24602:e2c3a3"}
01a2e725-0b97-751e-b847-83df03a941be	2027-01-05 18:38:14.462608+00	4	0	event	\N	\N	\N	\\xf817b1fb09d79e8e073db7f0bedfb160	\\x0fde73d7d4561e5b8a358bcf7ef4668d7b0a1083f0ff70ecc0de9839ff26dbcf	\\xc4b1a006f3d1a8f231eef07482ea9041c50cf112e938a8da798b9516628b238e	{"type":"version","model":"claude-sonnet-5-6","digest":"6cd199dde7eb607dd32574128b844a13cfcc9dbf24013d23435486d9c20c807d"}
01a2e725-0b97-751e-b847-83df03a941be	2027-01-05 18:38:14.462687+00	5	1	event	\N	\N	\N	\\x9240458f16ebd937036973585c36f651	\\xc00a7e49061c43728e84d36c5e004db1bef26727730e6e902c5b573ce924bdc9	\\x6b316b17ded2e4f7a73df8db4e5dd4269ff396ccd3ffeb48e3c425a62c71215f	{"type":"reply","stop_reason":"tool_use","request_id":"req_9e149cdb688249ae4c761205","usage":{"input_tokens":172,"output_tokens":54,"cache_read_tokens":0,"cache_write_tokens":0,"cost_usd":0.000884},"seconds":0.01,"seconds_worked":0.014}
01a2e725-0b97-751e-b847-83df03a941be	2027-01-05 18:38:14.462837+00	6	1	thought	\N	\N	\N	\\xa3212499482bcdcd13b880e58f100cbc	\\x46082b567972f688b79e0508d2e55161829a0c3abb1c87bf475cf9cb2cc8ab8e	\\x1cebf4423d3462c5c19866460a020c7458efe6310fe4ea6c39f8bd3d32e67029	{"type":"thinking","thinking":"One call will do.","signature":"8723a746f110fa3c1a5ffeae39b967f930760dfa8febb3adefe12a760af2f4a9"}
01a2e725-0b97-751e-b847-83df03a941be	2027-01-05 18:38:14.462845+00	7	1	action	\N	toolu_weigh	weigh	\\x7978c8327898a55884210da831237b88	\\xfe198fd6b7a185f7e58126dc9c95914c9c909089550def0bb386a578f43efbd0	\\x819d58473160ee481a13725f8cd5f31d807129d70029b67fca6b9efea65dbe47	{"type":"tool_use","name":"weigh","id":"toolu_weigh","input":{"parcel":"a crate"}}
01a2e725-0b97-751e-b847-83df03a941be	2027-01-05 18:38:14.478182+00	8	1	observation	f	toolu_weigh	weigh	\\x5059527136d2dfda2a7c76365a2df93c	\\xfde51531370615a402816060ae547c833eed42bd85cea9ad42ac18d2a7ec165e	\\x168f888e0238fcf5a6d411436c3080179089591e30ac9ac3872982c6b5a40e9f	{"type":"tool_result","tool_use_id":"toolu_weigh","content":"2 kg"}
01a2e725-0b97-751e-b847-83df03a941be	2027-01-05 18:38:14.482497+00	9	1	event	\N	\N	\N	\\x9af8f38a5ef2d10c0fcf1b3d539a14c4	\\x05a47ba3fc0bd96844cebe1a1a6e27f8253176cc547d0bc38ce97cb7cd9dec6c	\\x67e4470ec92ac80d8b7df548d95973679c554f536c401aec98fb65356675c117	{"type":"death","reason":"max_turns","detail":"it had no answer after turn 1, its last","seconds_worked":0.033}
01a2e725-0be9-721b-a143-af833c43bd88	2027-01-05 18:38:14.539178+00	3	0	event	\N	\N	\N	\\x5bc5d4d951628e781b53ff626b246c83	\\xa5a60ad286360d005c5374476915f23e5173b1deb98d3468dc87eadf819ee83e	\\x66fe1810e795ce02f5e993f8c6a9127b8f881755cc4c1d5a2a58b72131ad5435	{"type":"claim","worker":"worker:24602:e2c3a3"}
01a2e725-0c39-7c55-a2e2-a056e5487ed8	2027-01-05 18:38:14.737771+00	13	1	event	\N	\N	\N	\\x515db533c971eaf25e73fe71869c6efa	\\x06d150500b6c5ed930113daddc16ab6eacabec2e83ff34aeafd622ecc64e5755	\\x7c3ed2bbf781488860d20cef1350e57ff935cd53d97e5992b9739c287fe61c11	{"type":"death","reason":"unknown_outcome","detail":"nobody saw whether a call to `send` took effect","seconds_worked":0.068}
01a2e725-0ce9-7782-92e7-bff183b57b76	2027-01-05 18:38:14.778632+00	3	0	event	\N	\N	\N	\\x4a713ccfbf8f069760da706d74409f67	\\xf26cdf202009d1f1170c1ccebb62d9ce2e9abd9431694a50f827a2d63a0c639a	\\x628ea018418f118334a71707155ab5d2f215acf3a1f1e75720a999e126ef7e60	{"type":"claim","worker":"worker:24602:e2c3a3"}
01a2e725-0ce9-7782-92e7-bff183b57b76	2027-01-05 18:38:14.801239+00	4	0	event	\N	\N	\N	\\x3add942dcd2014c1d2bc98291f84d19b	\\xd8de80b66771b254c02ab9a5c367bd5eef9eb32a10b93267ebc8c596769b9da3	\\x6c26350e0f269f79633e47f028fc8b3f0a66fc434a4f0c14dc57e3a244577469	{"type":"version","model":"claude-sonnet-5-6","digest":"6cd199dde7eb607dd32574128b844a13cfcc9dbf24013d23435486d9c20c807d"}
01a2e725-0ce9-7782-92e7-bff183b57b76	2027-01-05 18:38:14.801298+00	5	1	event	\N	\N	\N	\\x3594f13fe984a803d8f38b6c8135e8e7	\\xa8d523cd17045ee433204a1d2e1783b0ea4a868f63d7ff97d9b53862a7e95ca4	\\x3802b8ac34c73d6baff14e37bbe7dfed458a80b66c230260718af8544847b595	{"type":"reply","stop_reason":"tool_use","request_id":"req_1290d954ec0e78aebc78823b","usage":{"input_tokens":174,"output_tokens":55,"cache_read_tokens":0,"cache_write_tokens":0,"cost_usd":0.000898},"seconds":0.004,"seconds_worked":0.023}
01a2e725-0ce9-7782-92e7-bff183b57b76	2027-01-05 18:38:14.801443+00	6	1	thought	\N	\N	\N	\\x1b6d3b8405db7749e05d6dd7ce2fb23f	\\x37f65de76b0149eff9ed525d3df75ad08209b6674d41112635bec04204c1339c	\\x4ff4bd82ee6e06cbb9d93b46ece4005fd16597ec9b9d95a7c45f09039dfe988d	{"type":"thinking","thinking":"One call will do.","signature":"e3091168924c2e2d3f83b42399be2c11d0f2adefb9580a9964e0d95202f4f117"}
01a2e725-0ce9-7782-92e7-bff183b57b76	2027-01-05 18:38:14.80145+00	7	1	action	\N	toolu_send	send	\\x20d406d37890acf2d916f3511f247f51	\\xabe174b48651205858009f8596bbe697f30ba6832272c2a2f6ee91ff28be3573	\\x6e644a025be025832233ab7fbd846ab4a0ceddfe00ace6f50ab0f9f9fc95c513	{"type":"tool_use","name":"send","id":"toolu_send","input":{"parcel":"a tube slowly"}}
01a2e725-0ce9-7782-92e7-bff183b57b76	2027-01-05 18:38:14.807098+00	8	1	event	\N	toolu_send	send	\\x53227e323e909d6b54d320bc2f5ed2c5	\\x956de2d030ac060d3c96a6a0a659c700941b8e53af7584bd7c2914245047ec9a	\\xe66ab0ac6ac637e79066a0a86aaba1e74e142f1e8cc92281b6d20976ef597396	{"type":"approval_request","seconds_worked":0.028}
01a2e725-0ce9-7782-92e7-bff183b57b76	2027-01-05 18:38:14.86106+00	10	1	event	\N	\N	\N	\\x96b4a5276a2a2392dd3c262edf019f7b	\\x76dc714e853b6628e8552916a1ffe6a00db0977e197a4516e953b6ecb419283f	\\x6b21f80cd055f7a23ac21eda0cac84df7c17cc4d24dafd059c3d9e6a4221e84b	{"type":"claim","worker":"worker:24602:e2c3a3"}
01a2e725-0ce9-7782-92e7-bff183b57b76	2027-01-05 18:38:14.87135+00	11	1	event	\N	toolu_send	send	\\x4e79fe3da2b0106fde74f35bc408ad1c	\\x2671bc72cbd133755d84f30041acce96afd15227fe8fa854c76ec0fc9cb2a9b5	\\x4f6974d2f3d9925349f0fbe863213d2c3193b019f13402e1d659840b9a44542f	{"type":"start"}
01a2e725-0d76-7a91-a9ed-dea505d605ab	2027-01-05 18:38:14.932187+00	3	0	event	\N	\N	\N	\\xd461166fe1ada6600a2c26c0478827a5	\\xa236cf0c90e3e5e15e868e8daad498ffada28810160a5c5854bc59019505590d	\\x89f2f98a529233f2cc504ee4a4ea8fce8ab56d92f07c792e35f5a3aa9fcf35bf	{"type":"claim","worker":"worker:24602:e2c3a3"}
01a2e725-0d76-7a91-a9ed-dea505d605ab	2027-01-05 18:38:14.959491+00	4	0	event	\N	\N	\N	\\xfa903d1c8fe85072b7438358ddf0fdbb	\\x365151f2207211787d39db0bb0eb8fdf403631f4c3950d31f0e8887f79013dd4	\\x1bb8ae7a46f79e3ceaa05b8d8973c633c17174b649351668940190cde838dd84	{"type":"version","model":"claude-sonnet-5-6","digest":"6cd199dde7eb607dd32574128b844a13cfcc9dbf24013d23435486d9c20c807d"}
01a2e725-0d76-7a91-a9ed-dea505d605ab	2027-01-05 18:38:14.959581+00	5	1	event	\N	\N	\N	\\x1a4fe0cd1063342290b40d69faa3db56	\\xe1bb884c20ab4b2b160a637a6f3a339f17985c99d7103468217df75737db30a6	\\x36608f2274ead9a0ff740b284a29fda12d64fea0c3e5f0cb03a53ee20d9cdc64	{"type":"reply","stop_reason":"tool_use","request_id":"req_d974fcf0291d2017c574d4c4","usage":{"input_tokens":174,"output_tokens":56,"cache_read_tokens":0,"cache_write_tokens":0,"cost_usd":0.000908},"seconds":0.009,"seconds_worked":0.027}
01a2e725-0d76-7a91-a9ed-dea505d605ab	2027-01-05 18:38:14.959773+00	6	1	thought	\N	\N	\N	\\xe31402528758749ac340fc65b89e4cb3	\\x53713e8fe76db1a66105a88cac9d6706a9b1ef2b6fb090cebdc0049dfd14a242	\\xc5b1f8db20b87b137852244a59dd1c4fab1875eee79c9d400a0e17760d00602e	{"type":"thinking","thinking":"One call will do.","signature":"39cda89bf097564579ea2e6d38c37d409e823195e2396ed8233b168dbe0a1a81"}
01a2e725-0d76-7a91-a9ed-dea505d605ab	2027-01-05 18:38:14.959785+00	7	1	action	\N	toolu_weigh	weigh	\\xdabab2f0c8a0fe658cf62732a790fdaf	\\x8aa895631a3cc78730512d61e7ea0b670552af11bdf06fe2c60fcfda0869a609	\\x719fa3c10c8f6e9dff2f7d56859a31b8f883b825594df542c7a284b22d7414a8	{"type":"tool_use","name":"weigh","id":"toolu_weigh","input":{"parcel":"a sack slowly"}}
01a2e725-0be9-721b-a143-af833c43bd88	2027-01-05 18:38:14.50499+00	1	0	goal	\N	\N	\N	\\x870b9fafb570319bfeaca6370dd6fa20	\\x822226c0b0f6c619b35d5497ec3816da9645d8492a44da181cb369261c169ac0	\\x7ca2d01f457bd7c9dc4bab7218b6a40c7d20e7ae484a6f7cfbe07ff0d3d6d6cd	{"type":"text","text":"send a letter"}
01a2e725-0be9-721b-a143-af833c43bd88	2027-01-05 18:38:14.505009+00	2	0	event	\N	\N	\N	\\xecb913bc88a98e52d8ce2679ac815c3a	\\x81364c5b74fe5b94d4956428db818040212a2455b58a8ca0f31ab6744c810cd9	\\xc2fb7c01ff4309eb0ed8ce77186c3b843c5bfc0394a0a558238c2c363d82929e	{"type":"submit","by":"operator","agent":"default","limits":{"max_turns":30,"max_cost_usd":5.0,"max_seconds":3600,"max_repeats":10}}
01a2e725-0c39-7c55-a2e2-a056e5487ed8	2027-01-05 18:38:14.584991+00	1	0	goal	\N	\N	\N	\\xbd13114acf82b8085bff8eefbde1a8ea	\\x342f7de819a6a31b41957b85a74b558b9681034d70ab61ebacc72805a9e04e8b	\\x9ed52631fb5edad6c0fec15754266cf3e915d0a7faafcb04ad9c11d363ff01a1	{"type":"text","text":"send a lost card"}
01a2e725-0c39-7c55-a2e2-a056e5487ed8	2027-01-05 18:38:14.585008+00	2	0	event	\N	\N	\N	\\x5f813501afac090a0a81e1ba540a3f8a	\\xc77a9a101722a947e11363a265be934d58c4990d417175358463bffbf35cef50	\\xd2fa9ec900b8d0c7de7d2f39a78db100a49c7f7a5194074d35b39c61bb47d9a3	{"type":"submit","by":"operator","agent":"default","limits":{"max_turns":30,"max_cost_usd":5.0,"max_seconds":3600,"max_repeats":10}}
01a2e725-0c39-7c55-a2e2-a056e5487ed8	2027-01-05 18:38:14.669701+00	9	1	event	\N	toolu_send	send	\\x589bb0a7b96c97b8ac40298738b69ee6	\\x86ee3e7a9e74b6007f3fb7a724afa93b7ebe85b273a5cd87dfb8ef7290d921ee	\\x9d480584519e70c66c8fcd171d84d72b04476d65747efe1375cbd9324d6d7245	{"type":"approval","by":"operator","approve":true}
01a2e725-0ce9-7782-92e7-bff183b57b76	2027-01-05 18:38:14.761219+00	1	0	goal	\N	\N	\N	\\xe83a9fd7e619d2eec6af45c866046aa1	\\x073dcb5928b64787c92d90c57f2a5a5740a70e68d7a0beb8273f2ee07f77ce03	\\x2a920d115e113c7cc4fb006d4c926734cab7c3a4c92d8eb3ef6e743e49e835bf	{"type":"text","text":"send a tube slowly"}
01a2e725-0ce9-7782-92e7-bff183b57b76	2027-01-05 18:38:14.76124+00	2	0	event	\N	\N	\N	\\x883846f8fcce240eff0a327e24b063e9	\\x5c3967b6d48918522be44d0587429576f07aff6d7089d2356f7c97421d9641df	\\x5d740380ae154197ad7f6b28da4b1d11c06ce95bf41349f6dfcc51b2ab1fc58b	{"type":"submit","by":"operator","agent":"default","limits":{"max_turns":30,"max_cost_usd":5.0,"max_seconds":3600,"max_repeats":10}}
01a2e725-0ce9-7782-92e7-bff183b57b76	2027-01-05 18:38:14.833452+00	9	1	event	\N	toolu_send	send	\\xc3bca73266266b74b6663fc578594336	\\xc24f16baa21c56796948239bbd22230c9e5488404f3063a67f79b7070128edf3	\\xa95a5cacf93b666da1eba4935fdccfff905cfc036a4cb850370df3af37712e89	{"type":"approval","by":"operator","approve":true}
01a2e725-0d76-7a91-a9ed-dea505d605ab	2027-01-05 18:38:14.902847+00	1	0	goal	\N	\N	\N	\\xa83f7a4ccc634803ac418c495ac539d6	\\xe44d3f8e551a295c9eb0eb1132f8f86bb268426361f8327bf5da4261304c175f	\\x51eaf15f78721863564bedee198e659ddaa73a94e94d88de7a7fdd04fb5d60f7	{"type":"text","text":"weigh a sack slowly"}
01a2e725-0d76-7a91-a9ed-dea505d605ab	2027-01-05 18:38:14.902867+00	2	0	event	\N	\N	\N	\\x64f009f2aeae5f96f0f7cf12c4df8ecb	\\x1d37af8c72536e79215a5a70cf46706ae56ca9105c4604fcb86e691d92b8314b	\\xf0687e7db2d4d0570f162a643c5b7a48ac1f315603bc6684eb4169b436ce7169	{"type":"submit","by":"operator","agent":"default","limits":{"max_turns":30,"max_cost_usd":5.0,"max_seconds":3600,"max_repeats":10}}
01a2e725-0e49-7253-90c0-b01a2917e2f6	2027-01-05 18:38:15.113682+00	1	0	goal	\N	\N	\N	\\x42ce7ae9497c49e5e4d73176b8e42264	\\x76b152a66d225494c30c0de4a23962753246003b45cc8b1f584ed9a614046526	\\xd2cb874951ee1f194ce1c656048ec1078f369503b2b89e5724b2be9f21d14f6c	{"type":"text","text":"weigh a \\u0000 and a 📦"}
01a2e725-0e49-7253-90c0-b01a2917e2f6	2027-01-05 18:38:15.113707+00	2	0	event	\N	\N	\N	\\x43a8c2bc039eb92d6b307a3f8aa032f7	\\x8b8c815873b80b7d3c2902566bd45cfb68a66df6323997afcdc3f77f8cd063d4	\\x5a8e682d69cc2782dcf90c4eef313df43096936d8c5f6fd9ebcb59c76c7ace24	{"type":"submit","by":"operator","agent":"default","limits":{"max_turns":30,"max_cost_usd":5.0,"max_seconds":3600,"max_repeats":10}}
01a2e725-0be9-721b-a143-af833c43bd88	2027-01-05 18:38:14.557696+00	4	0	event	\N	\N	\N	\\x8345bca5a950d4d74df83cd51d6b83b2	\\xfef7962af205bdae6668d703e19c2dae2597454117382954704ee9921260c98a	\\xdfe1afc5e580a0e1de150418d93f775d12facda64079e84bf9ded83a062c0799	{"type":"version","model":"claude-sonnet-5-6","digest":"6cd199dde7eb607dd32574128b844a13cfcc9dbf24013d23435486d9c20c807d"}
01a2e725-0be9-721b-a143-af833c43bd88	2027-01-05 18:38:14.557772+00	5	1	event	\N	\N	\N	\\x545268b26082129d8ff69a36675391c2	\\x0bd111dac38bb347a21e1d60da30d0198cd3d81d8217720b7db9bc54ff97f971	\\x7699061225ba0682f24226df63774996292998ca38b8dbbb98faf76e6b1de5c9	{"type":"reply","stop_reason":"tool_use","request_id":"req_a1a828e2a8a99f9d024293db","usage":{"input_tokens":172,"output_tokens":54,"cache_read_tokens":0,"cache_write_tokens":0,"cost_usd":0.000884},"seconds":0.01,"seconds_worked":0.019}
01a2e725-0be9-721b-a143-af833c43bd88	2027-01-05 18:38:14.557926+00	6	1	thought	\N	\N	\N	\\xf31fd6fa8bb847f1194b1b5a1d702bfc	\\x003bde34c4bbf9c96e988f954ab164b1db41f54b6b14adbf4048038ed3e5915d	\\x525c290c44758c24b529cb7cc2e287d1039a5f49b7282c6abfe7f531760ea308	{"type":"thinking","thinking":"One call will do.","signature":"9db5cd65e50b5121b16890bb3548cbf2bf14d92ca7a10d784cba10228c7afeea"}
01a2e725-0be9-721b-a143-af833c43bd88	2027-01-05 18:38:14.557934+00	7	1	action	\N	toolu_send	send	\\x33961e74af0de23d8f739a966fb042e3	\\xbb0302aa580aeda9e624c8f7db0a4e92297f0826437847c9a42ff331c58b7ee3	\\x6ee0fc6d968c383296d31e31621ca0e328564e16261851e50e0666294a228e44	{"type":"tool_use","name":"send","id":"toolu_send","input":{"parcel":"a letter"}}
01a2e725-0be9-721b-a143-af833c43bd88	2027-01-05 18:38:14.569058+00	8	1	event	\N	toolu_send	send	\\x1bdf6b6bad0d52bfac0ce2a804a47e21	\\x55e58377cded2c65d3ad0052f182871260a0313980011195d231608dbfd63c5b	\\x52c9a9d46ce42f3074a6d354b0a86ca9d5e50f9e63e978d1b4dc524343ce930e	{"type":"approval_request","seconds_worked":0.03}
01a2e725-0c39-7c55-a2e2-a056e5487ed8	2027-01-05 18:38:14.61201+00	3	0	event	\N	\N	\N	\\xf5b6ab50d95e615c6f8b56a178f20158	\\xb20b579d0fbff3d6f17a1629d5feb890e72265ae3cc5f804edd050ca1e1ad0e8	\\x134f18eef30111f339ade09fdb653cb2d9d637b542b14a6ff367d9dd883ae764	{"type":"claim","worker":"worker:24602:e2c3a3"}
01a2e725-0c39-7c55-a2e2-a056e5487ed8	2027-01-05 18:38:14.630387+00	4	0	event	\N	\N	\N	\\x3d30c49ef24b3e04b3ff8dd355896607	\\x5f3107425a2d10ab11f2f72db389f711782e4bdeef0e28a2f934e7c64d974345	\\x813f14a1c324fafc6cc333edd043f4ff262d1de67f33f3df59f17642d4fb2dff	{"type":"version","model":"claude-sonnet-5-6","digest":"6cd199dde7eb607dd32574128b844a13cfcc9dbf24013d23435486d9c20c807d"}
01a2e725-0c39-7c55-a2e2-a056e5487ed8	2027-01-05 18:38:14.630453+00	5	1	event	\N	\N	\N	\\x88206d90ad005e8f07524cebc2d70731	\\x02e35c57402240ab894bd2ef4aa486b1e23a73a7fb7d2125be9719257725675a	\\x2d6c84cb601157d713141f61ae708fe0eccbe48c8aaa2260b5ac447404fe6425	{"type":"reply","stop_reason":"tool_use","request_id":"req_3569c2abb4da28341079916f","usage":{"input_tokens":173,"output_tokens":55,"cache_read_tokens":0,"cache_write_tokens":0,"cost_usd":0.000896},"seconds":0.008,"seconds_worked":0.018}
01a2e725-0c39-7c55-a2e2-a056e5487ed8	2027-01-05 18:38:14.6306+00	6	1	thought	\N	\N	\N	\\x061b1d4f1e629b2db3495c9a97e912d0	\\x261e988b00bd5518b9ee36601738fa76a2c246d24cc8f1f5ce49cf899adfc7d9	\\x0a6a101e0c205539a9e60978f07e2a9230980a0d0c0aab85f5c513d0f2fac641	{"type":"thinking","thinking":"One call will do.","signature":"61aa4ea606a77716390f17ae639f00382020b8428590ab1b9b1a606ebb78c0b9"}
01a2e725-0c39-7c55-a2e2-a056e5487ed8	2027-01-05 18:38:14.630608+00	7	1	action	\N	toolu_send	send	\\x72e4dc039f863f816b2c434d68cb2b10	\\x1a2970cf2c440fac344edae87c4c13c04a55548c7c624c59762f8dd6c8b7c555	\\x243c4491b098aab578ae48d4cceee602a106c9205ce976312f9dc918949170da	{"type":"tool_use","name":"send","id":"toolu_send","input":{"parcel":"a lost card"}}
01a2e725-0c39-7c55-a2e2-a056e5487ed8	2027-01-05 18:38:14.639528+00	8	1	event	\N	toolu_send	send	\\x5ab4153938ee7693bae6708f7bc87dfa	\\xe7c57fc8025be2cdb6c50a986c6963f9450eafa53fed35e1f60f11a0a835fe8d	\\x91903f7eeb619dad0cf640fc704bc723b4a49d9d59b969b3630f6c87d6fa6e4f	{"type":"approval_request","seconds_worked":0.028}
01a2e725-0c39-7c55-a2e2-a056e5487ed8	2027-01-05 18:38:14.697603+00	10	1	event	\N	\N	\N	\\x9603983d8f01e4956c29a73dd8e41a4a	\\x9012e4240832b4d6bd86878d29cacea2e6590b138497b2033bf90c2abe3bc48a	\\x6b967140f6f49945c01cc65c219c4668f41727738288ba9ef394f1b764e3b950	{"type":"claim","worker":"worker:24602:e2c3a3"}
01a2e725-0c39-7c55-a2e2-a056e5487ed8	2027-01-05 18:38:14.721487+00	11	1	event	\N	toolu_send	send	\\x2dd45313e92fff56d99f036dcad2bd88	\\x391d2af8ccd1c319e57b8ca9ebb63e914366f796ec7b53cd79334c1b1afc53a1	\\x15c293352ec1765d1933636f0f26f366072a92430634c4f31fd0c8f0f1d42bcb	{"type":"start"}
01a2e725-0c39-7c55-a2e2-a056e5487ed8	2027-01-05 18:38:14.727955+00	12	1	event	\N	toolu_send	send	\\x01a2881181398b2812a9d96a7d7ffed4	\\xdb9462073e5a4f32487fcfd311d7d81470d22935f1820f1707b527185314b342	\\xf9fc150321c03e1ddfc2e585b92cbea0a4e6030e16bfa1fac6ef786be8fd5c8c	{"type":"unknown","error":"the courier hung up"}
\.

COPY errands.versions (digest, body) FROM stdin;
6cd199dde7eb607dd32574128b844a13cfcc9dbf24013d23435486d9c20c807d	{"system":"You run the post room.","tools":[{"name":"weigh","description":"Weigh a parcel.","input_schema":{"additionalProperties":false,"properties":{"parcel":{"type":"string"}},"required":["parcel"],"type":"object"}},{"name":"send","description":"Send a parcel.","input_schema":{"additionalProperties":false,"properties":{"parcel":{"type":"string"}},"required":["parcel"],"type":"object"}}],"approvals":{"send":true}}
\.

COPY errands.workers (id, agents, slots, started_at, unbroken_since, expires_at) FROM stdin;
worker:24602:e2c3a3	{default}	200	2027-01-05 18:38:13.27169+00	2027-01-05 18:38:13.27169+00	2025-01-01 00:00:00+00
\.

ALTER TABLE ONLY errands.activity
    ADD CONSTRAINT activity_pkey PRIMARY KEY (hour, agent, shard);

ALTER TABLE ONLY errands.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);

ALTER TABLE ONLY errands.deliveries
    ADD CONSTRAINT deliveries_pkey PRIMARY KEY (id);

ALTER TABLE ONLY errands.keys
    ADD CONSTRAINT keys_pkey PRIMARY KEY (digest);

ALTER TABLE ONLY errands.pauses
    ADD CONSTRAINT pauses_pkey PRIMARY KEY (agent, cause);

ALTER TABLE ONLY errands.runs
    ADD CONSTRAINT runs_pkey PRIMARY KEY (id);

ALTER TABLE ONLY errands.steps
    ADD CONSTRAINT steps_pkey PRIMARY KEY (run_id, seq);

ALTER TABLE ONLY errands.versions
    ADD CONSTRAINT versions_pkey PRIMARY KEY (digest);

ALTER TABLE ONLY errands.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (id);

CREATE INDEX deliveries_by_run ON errands.deliveries USING btree (run_id);

CREATE INDEX deliveries_due ON errands.deliveries USING btree (webhook, due_at);

CREATE INDEX interventions_by_age ON errands.interventions USING btree (at);

CREATE UNIQUE INDEX keys_in_use ON errands.keys USING btree (name) WHERE (revoked_at IS NULL);

CREATE INDEX runs_by_agent ON errands.runs USING btree (agent, state, created_at, id);

CREATE INDEX runs_by_batch ON errands.runs USING btree ("left"((metadata ->> 'batch'::text), 100), state, created_at, id) WHERE ((metadata ->> 'batch'::text) IS NOT NULL);

CREATE INDEX runs_by_metadata ON errands.runs USING gin (metadata jsonb_path_ops) WHERE (metadata <> '{}'::jsonb);

CREATE INDEX runs_by_state ON errands.runs USING btree (state, created_at, id);

CREATE INDEX runs_by_tenant ON errands.runs USING btree (tenant, state, created_at, id) WHERE (tenant IS NOT NULL);

CREATE INDEX runs_cancelling ON errands.runs USING btree (holder) WHERE (cancel IS NOT NULL);

CREATE INDEX runs_dead ON errands.runs USING btree (reason, created_at, id) INCLUDE (agent, finished_at) WHERE (reason IS NOT NULL);

CREATE INDEX runs_held ON errands.runs USING btree (holder) WHERE (holder IS NOT NULL);

CREATE UNIQUE INDEX runs_once ON errands.runs USING btree (idempotency_key, COALESCE(tenant, ''::text)) WHERE (idempotency_key IS NOT NULL);

CREATE INDEX runs_queued ON errands.runs USING btree (agent, rank, offered_at) INCLUDE (priority, due_at) WHERE (state = 'queued'::errands.state);

CREATE TRIGGER append_only BEFORE DELETE OR UPDATE ON errands.steps FOR EACH ROW EXECUTE FUNCTION errands.guard_steps();

CREATE TRIGGER never_emptied BEFORE TRUNCATE ON errands.steps FOR EACH STATEMENT EXECUTE FUNCTION errands.guard_steps();
CREATE TRIGGER redaction AFTER INSERT ON errands.steps FOR EACH ROW WHEN (((new.kind = 'event'::errands.kind) AND starts_with(new.body, '{"type":"redact",'::text))) EXECUTE FUNCTION errands.redact();

ALTER TABLE ONLY errands.deliveries
    ADD CONSTRAINT deliveries_run_id_fkey FOREIGN KEY (run_id) REFERENCES errands.runs(id) ON DELETE CASCADE;
