apiVersion: 1
providers:
  - name: Errands
    type: file
    options: {path: /etc/grafana/provisioning/dashboards}
