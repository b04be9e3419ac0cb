# Every API process exports the same gauges, so they are aggregated with max, never sum.
groups:
  - name: errands-runs
    rules:
      # Compare timestamps: the count is unchanged if one dead letter is added while another is redriven.
      - alert: ErrandsNewDeadLetter
        expr: |
          max by (agent, reason) (errands_dead_letters) > 0
          and max by (agent, reason) (errands_last_dead_letter_timestamp_seconds) > time() - 300
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.agent }} has a new dead letter: {{ $labels.reason }} ({{ $value }} in all)."
          runbook: docs/runbook.md#errandsnewdeadletter

      - alert: ErrandsDeadLettersLeft
        expr: max by (agent, reason) (errands_dead_letters) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} has had dead letters for an hour: {{ $labels.reason }} ({{ $value }} in all)."
          runbook: docs/runbook.md#errandsdeadlettersleft

      - alert: ErrandsUnknownCalls
        expr: max by (agent) (errands_unknown_calls) > 0
        labels: {severity: critical}
        annotations:
          summary: "Calls of {{ $labels.agent }} may have taken effect, and nobody has recorded the outcome ({{ $value }} in all)."
          runbook: docs/runbook.md#errandsunknowncalls

      - alert: ErrandsAgentHitsLimit
        expr: |
          (sum by (agent, reason) (increase(errands_runs_finished_total{reason=~"max_.+"}[1h])) >= 5)
          / on (agent) group_left sum by (agent) (increase(errands_runs_finished_total[1h]))
          > 0.05
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.agent }}'s runs hit {{ $labels.reason }} in the last hour."
          runbook: docs/runbook.md#errandsagenthitslimit

      - alert: ErrandsQueueStalled
        expr: |
          max by (agent) (errands_oldest_queued_seconds) > 600
          unless on (agent) increase(errands_runs_finished_total[10m]) > 0
          unless on (agent) errands_paused == 1
          unless on (agent) errands_agent_workers == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.agent }} is finishing no runs, and one has been queued for {{ $value | humanizeDuration }}."
          runbook: docs/runbook.md#errandsqueuestalled

      - alert: ErrandsQueueSlow
        expr: |
          max by (agent) (errands_oldest_queued_seconds{priority!="low"}) > 900
          and on (agent) increase(errands_runs_finished_total[10m]) > 0
          unless on (agent) errands_paused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} has a backlog: a run has been queued for {{ $value | humanizeDuration }}."
          runbook: docs/runbook.md#errandsqueueslow

      - alert: ErrandsAgentPaused
        expr: max by (agent, cause) (errands_paused{cause!="operator"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.agent }} is paused: {{ $labels.cause }}."
          runbook: docs/runbook.md#errandsagentpaused

      - alert: ErrandsAgentLeftPaused
        expr: max by (agent) (errands_paused{cause="operator"}) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "An operator paused {{ $labels.agent }} over an hour ago."
          runbook: docs/runbook.md#errandsagentleftpaused

      - alert: ErrandsApprovalStale
        expr: max by (agent) (errands_oldest_waiting_seconds) > 3600
        labels: {severity: warning}
        annotations:
          summary: "A run of {{ $labels.agent }} has waited {{ $value | humanizeDuration }} for an approval."
          runbook: docs/runbook.md#errandsapprovalstale

  - name: errands-dependencies
    rules:
      # Rate limits are normal. A rejected API key, a spend cap or a missing model pauses the agent, which has its own alert.
      - record: model:errands_model_errors:increase10m
        expr: sum by (model) (increase(errands_model_errors_total{type!~"rate_limit|refused_key|spend_cap|model_not_found"}[10m]))

      - alert: ErrandsModelErrors
        expr: |
          model:errands_model_errors:increase10m >= 5
          unless model:errands_model_errors:increase10m
            <= sum by (model) (increase(errands_model_request_seconds_count[10m])) / 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | printf "%.0f" }} requests to {{ $labels.model }} failed in 10 minutes.'
          runbook: docs/runbook.md#errandsmodelerrors

      - alert: ErrandsToolErrors
        expr: |
          (sum by (tool) (increase(errands_tool_calls_total{outcome!~"ok|denied"}[10m])) >= 5)
          / sum by (tool) (increase(errands_tool_calls_total{outcome!="denied"}[10m]))
          > 0.25
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.tool }} fail."
          runbook: docs/runbook.md#errandstoolerrors

      - record: agent:errands_cost_usd:increase1h
        expr: sum by (agent) (increase(errands_cost_usd_total[1h]))

      # Without the offset, a spike would raise its own baseline.
      - alert: ErrandsUnusualSpend
        expr: |
          agent:errands_cost_usd:increase1h > 10
          unless agent:errands_cost_usd:increase1h <= 2 * max_over_time(agent:errands_cost_usd:increase1h[7d] offset 3h)
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.agent }} spent ${{ $value | printf "%.0f" }} in the last hour.'
          runbook: docs/runbook.md#errandsunusualspend

      - alert: ErrandsWebhookFailing
        expr: max by (webhook, state) (errands_failing_webhooks) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Deliveries to {{ $labels.webhook }} fail: {{ $value }} {{ $labels.state }}."
          runbook: docs/runbook.md#errandswebhookfailing

  - name: errands-processes
    rules:
      - alert: ErrandsNoWorkers
        expr: max(errands_workers) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker is alive.
          runbook: docs/runbook.md#errandsnoworkers

      - alert: ErrandsAgentHasNoWorker
        expr: |
          max by (agent) (errands_agent_workers) == 0
          and on (agent) errands_runs{state=~"queued|running"} > 0
          and on () errands_workers > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.agent }} has queued or running runs, and no worker serves it."
          runbook: docs/runbook.md#errandsagenthasnoworker

      - alert: ErrandsPostgresDown
        expr: max(errands_postgres_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The API cannot read Postgres.
          runbook: docs/runbook.md#errandspostgresdown

      # min, not max: each API process remembers only its own failed writes.
      - alert: ErrandsPostgresNotWritable
        expr: min(errands_postgres_writable) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Postgres is read-only, or its disk is full.
          runbook: docs/runbook.md#errandspostgresnotwritable

      # A stopped container is removed from DNS, so its `up` series disappears instead of becoming 0.
      - alert: ErrandsScrapeMissing
        expr: |
          up{job=~"errands-api|errands-worker"} == 0
          or absent(up{job="errands-api"})
          or absent(up{job="errands-worker"})
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot scrape {{ $labels.job }}{{ with $labels.instance }} at {{ . }}{{ end }}."
          runbook: docs/runbook.md#errandsscrapemissing
