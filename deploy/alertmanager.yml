receivers:
  - name: operators
    # Until you uncomment and configure a receiver, alerts appear only in Alertmanager's web UI.
    # slack_configs: [{api_url: "YOUR_URL", send_resolved: true, text: "{{ range .Alerts }}{{ .Annotations.summary }} See {{ .Annotations.runbook }}\n{{ end }}"}]
    # pagerduty_configs: [{routing_key: "YOUR_KEY", severity: "{{ .CommonLabels.severity }}"}]
    # webhook_configs: [{url: "YOUR_URL"}]

route:
  receiver: operators
  group_by: [alertname, agent]
  group_wait: 5s
  # An alert that joins a group, such as a dead letter with another reason, waits this long.
  group_interval: 30s
  repeat_interval: 4h

inhibit_rules:
  - source_matchers: [alertname = ErrandsNoWorkers]
    target_matchers: [alertname = ErrandsScrapeMissing, job = errands-worker]
