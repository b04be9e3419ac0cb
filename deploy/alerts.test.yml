# promtool test rules deploy/alerts.test.yml
# Samples are a minute apart, and the clock starts at 0.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a new dead letter alerts immediately, although old ones remain and their count stays the same
    interval: 1m
    input_series:
      - {series: 'errands_dead_letters{agent="shop",reason="max_turns",instance="a"}', values: 3x70}
      - {series: 'errands_dead_letters{agent="shop",reason="max_turns",instance="b"}', values: 3x70}
      - {series: 'errands_last_dead_letter_timestamp_seconds{agent="shop",reason="max_turns"}', values: 1x29 1799x40}
      - {series: 'errands_dead_letters{agent="shop",reason="refusal"}', values: 0x39 1 0x30}
      - {series: 'errands_last_dead_letter_timestamp_seconds{agent="shop",reason="refusal"}', values: 0x39 2399 0x30}
    alert_rule_test:
      - {alertname: ErrandsNewDeadLetter, eval_time: 29m}
      - alertname: ErrandsNewDeadLetter
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, agent: shop, reason: max_turns}
            exp_annotations:
              summary: "shop has a new dead letter: max_turns (3 in all)."
              runbook: docs/runbook.md#errandsnewdeadletter
      - alertname: ErrandsNewDeadLetter
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical, agent: shop, reason: refusal}
            exp_annotations:
              summary: "shop has a new dead letter: refusal (1 in all)."
              runbook: docs/runbook.md#errandsnewdeadletter
      - {alertname: ErrandsNewDeadLetter, eval_time: 41m}
      - {alertname: ErrandsDeadLettersLeft, eval_time: 59m}
      - alertname: ErrandsDeadLettersLeft
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, agent: shop, reason: max_turns}
            exp_annotations:
              summary: "shop has had dead letters for an hour: max_turns (3 in all)."
              runbook: docs/runbook.md#errandsdeadlettersleft

  - name: an unknown call alerts until it is resolved, with or without a dead letter
    interval: 1m
    input_series:
      - {series: 'errands_unknown_calls{agent="shop",instance="a"}', values: 0 2x99 0}
      - {series: 'errands_unknown_calls{agent="shop",instance="b"}', values: 0 2x99 0}
    alert_rule_test:
      - {alertname: ErrandsUnknownCalls, eval_time: 0m}
      - alertname: ErrandsUnknownCalls
        eval_time: 100m
        exp_alerts:
          - exp_labels: {severity: critical, agent: shop}
            exp_annotations:
              summary: "Calls of shop may have taken effect, and nobody has recorded the outcome (2 in all)."
              runbook: docs/runbook.md#errandsunknowncalls
      - {alertname: ErrandsUnknownCalls, eval_time: 101m}

  - name: a limit alerts when both the count and the fraction of runs that hit it exceed their thresholds
    interval: 1m
    input_series:
      - {series: 'errands_runs_finished_total{agent="shop",state="dead",reason="max_turns"}', values: 0+1x60}
      - {series: 'errands_runs_finished_total{agent="shop",state="dead",reason="refusal"}', values: 0+1x60}
      - {series: 'errands_runs_finished_total{agent="shop",state="succeeded"}', values: 0+2x60}
      - {series: 'errands_runs_finished_total{agent="busy",state="dead",reason="max_turns"}', values: 0+1x60}
      - {series: 'errands_runs_finished_total{agent="busy",state="succeeded"}', values: 0+100x60}
    alert_rule_test:
      - {alertname: ErrandsAgentHitsLimit, eval_time: 3m}
      - alertname: ErrandsAgentHitsLimit
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, agent: shop, reason: max_turns}
            exp_annotations:
              summary: 25% of shop's runs hit max_turns in the last hour.
              runbook: docs/runbook.md#errandsagenthitslimit

  - name: a queue with no throughput is stalled, one with throughput is slow, and a low-priority batch is neither
    interval: 1m
    input_series:
      - {series: 'errands_oldest_queued_seconds{agent="stuck",priority="normal"}', values: 0+60x30}
      - {series: 'errands_runs_finished_total{agent="stuck",state="succeeded"}', values: 7x30}
      - {series: 'errands_paused{agent="stuck",cause="operator"}', values: 0x30}
      - {series: 'errands_agent_workers{agent="stuck"}', values: 1x30}
      - {series: 'errands_oldest_queued_seconds{agent="busy",priority="normal"}', values: 0+60x30}
      - {series: 'errands_runs_finished_total{agent="busy",state="succeeded"}', values: 0+5x30}
      - {series: 'errands_oldest_queued_seconds{agent="batch",priority="low"}', values: 0+60x30}
      - {series: 'errands_runs_finished_total{agent="batch",state="succeeded"}', values: 0+5x30}
      - {series: 'errands_oldest_queued_seconds{agent="paused",priority="normal"}', values: 0+60x30}
      - {series: 'errands_paused{agent="paused",cause="operator"}', values: 1x30}
      - {series: 'errands_oldest_queued_seconds{agent="alone",priority="normal"}', values: 0+60x30}
      - {series: 'errands_agent_workers{agent="alone"}', values: 0x30}
    alert_rule_test:
      - {alertname: ErrandsQueueStalled, eval_time: 14m}
      - alertname: ErrandsQueueStalled
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, agent: stuck}
            exp_annotations:
              summary: stuck is finishing no runs, and one has been queued for 25m 0s.
              runbook: docs/runbook.md#errandsqueuestalled
      - {alertname: ErrandsQueueSlow, eval_time: 19m}
      - alertname: ErrandsQueueSlow
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, agent: busy}
            exp_annotations:
              summary: "busy has a backlog: a run has been queued for 25m 0s."
              runbook: docs/runbook.md#errandsqueueslow

  - name: an automatic pause alerts after a minute, and an operator's pause after an hour
    interval: 1m
    input_series:
      - {series: 'errands_paused{agent="shop",cause="refused_key"}', values: 0x9 1x60}
      - {series: 'errands_paused{agent="batch",cause="operator"}', values: 1x70}
    alert_rule_test:
      - {alertname: ErrandsAgentPaused, eval_time: 9m}
      - alertname: ErrandsAgentPaused
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, agent: shop, cause: refused_key}
            exp_annotations:
              summary: "shop is paused: refused_key."
              runbook: docs/runbook.md#errandsagentpaused
      - {alertname: ErrandsAgentLeftPaused, eval_time: 59m}
      - alertname: ErrandsAgentLeftPaused
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, agent: batch}
            exp_annotations:
              summary: An operator paused batch over an hour ago.
              runbook: docs/runbook.md#errandsagentleftpaused

  - name: an approval is stale after an hour
    interval: 1m
    input_series:
      - {series: 'errands_oldest_waiting_seconds{agent="shop"}', values: 0+60x70}
    alert_rule_test:
      - {alertname: ErrandsApprovalStale, eval_time: 60m}
      - alertname: ErrandsApprovalStale
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning, agent: shop}
            exp_annotations:
              summary: A run of shop has waited 1h 1m 0s for an approval.
              runbook: docs/runbook.md#errandsapprovalstale

  - name: a model whose requests all fail alerts, and rate limits or rare errors do not
    interval: 1m
    input_series:
      - {series: 'errands_model_errors_total{model="down",type="overloaded"}', values: 0+2x20}
      - {series: 'errands_model_errors_total{model="limited",type="rate_limit"}', values: 0+50x20}
      - {series: 'errands_model_errors_total{model="busy",type="server"}', values: 0+2x20}
      - {series: 'errands_model_request_seconds_count{model="busy"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: ErrandsModelErrors, eval_time: 5m}
      - alertname: ErrandsModelErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: down}
            exp_annotations:
              summary: 20 requests to down failed in 10 minutes.
              runbook: docs/runbook.md#errandsmodelerrors

  - name: a failing tool alerts, and denied calls or rare errors do not
    interval: 1m
    input_series:
      - {series: 'errands_tool_calls_total{tool="orders",outcome="error"}', values: 0+1x20}
      - {series: 'errands_tool_calls_total{tool="orders",outcome="timeout"}', values: 0+1x20}
      - {series: 'errands_tool_calls_total{tool="orders",outcome="ok"}', values: 0+2x20}
      - {series: 'errands_tool_calls_total{tool="refund",outcome="denied"}', values: 0+5x20}
      - {series: 'errands_tool_calls_total{tool="refund",outcome="ok"}', values: 0+1x20}
      - {series: 'errands_tool_calls_total{tool="python",outcome="error"}', values: 0+2x20}
      - {series: 'errands_tool_calls_total{tool="python",outcome="ok"}', values: 0+20x20}
    alert_rule_test:
      - {alertname: ErrandsToolErrors, eval_time: 5m}
      - alertname: ErrandsToolErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, tool: orders}
            exp_annotations:
              summary: 50% of calls to orders fail.
              runbook: docs/runbook.md#errandstoolerrors

  - name: a spike in spend alerts, and steady or small spend does not
    interval: 1m
    input_series:
      - {series: 'errands_cost_usd_total{agent="shop"}', values: 0+0.1x299 30+1x60}
      - {series: 'errands_cost_usd_total{agent="steady"}', values: 0+1x360}
      - {series: 'errands_cost_usd_total{agent="small"}', values: 0x299 0+0.1x60}
    alert_rule_test:
      - {alertname: ErrandsUnusualSpend, eval_time: 5h}
      - alertname: ErrandsUnusualSpend
        eval_time: 6h
        exp_alerts:
          - exp_labels: {severity: warning, agent: shop}
            exp_annotations:
              summary: shop spent $60 in the last hour.
              runbook: docs/runbook.md#errandsunusualspend

  - name: a webhook alerts when it keeps failing, and not when a retry succeeds
    interval: 1m
    input_series:
      - {series: 'errands_failing_webhooks{webhook="billing",state="retrying"}', values: 4x20}
      - {series: 'errands_failing_webhooks{webhook="billing",state="given_up"}', values: 0x20}
      - {series: 'errands_failing_webhooks{webhook="chat",state="retrying"}', values: 1x5 0x15}
    alert_rule_test:
      - {alertname: ErrandsWebhookFailing, eval_time: 14m}
      - alertname: ErrandsWebhookFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, webhook: billing, state: retrying}
            exp_annotations:
              summary: "Deliveries to billing fail: 4 retrying."
              runbook: docs/runbook.md#errandswebhookfailing

  - name: an agent with runs and no worker alerts, and only ErrandsNoWorkers fires when there are no workers
    interval: 1m
    input_series:
      - {series: errands_workers, values: 1x9 0x10}
      - {series: 'errands_agent_workers{agent="batch"}', values: 0x20}
      - {series: 'errands_runs{agent="batch",state="queued"}', values: 9x20}
      - {series: 'errands_agent_workers{agent="idle"}', values: 0x20}
      - {series: 'errands_runs{agent="idle",state="queued"}', values: 0x20}
      - {series: 'errands_agent_workers{agent="shop"}', values: 1x9 0x10}
      - {series: 'errands_runs{agent="shop",state="queued"}', values: 9x20}
    alert_rule_test:
      - alertname: ErrandsAgentHasNoWorker
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, agent: batch}
            exp_annotations:
              summary: batch has queued or running runs, and no worker serves it.
              runbook: docs/runbook.md#errandsagenthasnoworker
      - {alertname: ErrandsAgentHasNoWorker, eval_time: 15m}
      - {alertname: ErrandsNoWorkers, eval_time: 11m}
      - alertname: ErrandsNoWorkers
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No worker is alive.
              runbook: docs/runbook.md#errandsnoworkers

  - name: Postgres is down when no API process can read it
    interval: 1m
    input_series:
      - {series: 'errands_postgres_up{instance="a"}', values: 0x20}
      - {series: 'errands_postgres_up{instance="b"}', values: 1x9 0x10}
    alert_rule_test:
      - {alertname: ErrandsPostgresDown, eval_time: 9m}
      - alertname: ErrandsPostgresDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The API cannot read Postgres.
              runbook: docs/runbook.md#errandspostgresdown

  - name: Postgres is not writable when any API process has been unable to write for a minute
    interval: 1m
    input_series:
      - {series: 'errands_postgres_writable{instance="a"}', values: 1x20}
      - {series: 'errands_postgres_writable{instance="b"}', values: 1x4 0 1x3 0x4 1x5}
    alert_rule_test:
      - {alertname: ErrandsPostgresNotWritable, eval_time: 5m}
      - {alertname: ErrandsPostgresNotWritable, eval_time: 10m}
      - alertname: ErrandsPostgresNotWritable
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Postgres is read-only, or its disk is full.
              runbook: docs/runbook.md#errandspostgresnotwritable
      - {alertname: ErrandsPostgresNotWritable, eval_time: 15m}

  - name: a target that fails or a job with no targets alerts, and scaling down does not
    interval: 1m
    input_series:
      - {series: 'up{job="errands-api",instance="a"}', values: 1x9 stale}
      - {series: 'up{job="errands-worker",instance="b"}', values: 1x9 0x10}
      - {series: 'up{job="errands-worker",instance="c"}', values: 1 0 stale}
    alert_rule_test:
      - {alertname: ErrandsScrapeMissing, eval_time: 9m}
      - alertname: ErrandsScrapeMissing
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, job: errands-api}
            exp_annotations:
              summary: Prometheus cannot scrape errands-api.
              runbook: docs/runbook.md#errandsscrapemissing
          - exp_labels: {severity: critical, job: errands-worker, instance: b}
            exp_annotations:
              summary: Prometheus cannot scrape errands-worker at b.
              runbook: docs/runbook.md#errandsscrapemissing
