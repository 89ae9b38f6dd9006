global:
  scrape_interval: 5s

scrape_configs:
  # The gateway's page holds every service's metrics, each with a `replica` label.
  - job_name: triptych
    static_configs:
      - targets: ["gateway:8000"]
