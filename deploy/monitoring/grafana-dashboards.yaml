apiVersion: 1
providers:
  - name: Triptych
    type: file
    options: {path: /etc/grafana/dashboards}
