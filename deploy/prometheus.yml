global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

# A service name resolves to one address per container. A static target would reach only one of them at a time.
scrape_configs:
  - job_name: errands-api
    dns_sd_configs:
      - {names: [api], type: A, port: 8001, refresh_interval: 10s}
  - job_name: errands-worker
    dns_sd_configs:
      - {names: [worker], type: A, port: 8002, refresh_interval: 10s}
