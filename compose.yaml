# `docker compose up` serves SmolVLM on 127.0.0.1:8000. docs/containers.md has the rest.
name: triptych

x-service: &service
  image: triptych:cpu
  pull_policy: never # The encoder's entry builds it.
  init: true
  restart: unless-stopped
  stop_grace_period: 40s # Longer than the drain.
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-model: &model
  <<: *service
  environment:
    TRIPTYCH_MODEL: ${TRIPTYCH_MODEL:-}
    TRIPTYCH_REVISION: ${TRIPTYCH_REVISION:-}
    TRIPTYCH_API_KEY: ${TRIPTYCH_API_KEY:-}
    TRIPTYCH_TRUSTED_PEER_KEY: ${TRIPTYCH_TRUSTED_PEER_KEY:-}
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - cache:/cache
    - ${MODELS_DIR:-no-models}:/models:ro

x-checks: &checks
  interval: 10s # Each check starts a process on the model's cores.
  timeout: 10s
  start_period: 30m # The first start downloads the model.

services:
  encoder:
    <<: *model
    build: # Only here, since builds of one name would race. The other services depend on this one.
      context: .
      target: cpu
      args: [TORCH_INDEX_URL, PIP_NO_INDEX]
    command: encoder --idle-if-text-only ${MODEL_ARGS:-} ${ENCODER_ARGS:-}
    healthcheck:
      <<: *checks
      test: [CMD, python, -m, triptych_cli.probe, "127.0.0.1:50051"]

  llm:
    <<: *model
    command: llm --encoder encoder:50051 ${MODEL_ARGS:-} ${LLM_ARGS:-}
    depends_on:
      encoder: {condition: service_healthy} # It times its steps as it starts, and on a card takes what is left.
    healthcheck:
      <<: *checks
      test: [CMD, python, -m, triptych_cli.probe, "127.0.0.1:50052"]

  gateway:
    <<: *service
    command: gateway --llm llm:50052 ${GATEWAY_ARGS:-}
    environment:
      TRIPTYCH_API_KEY: ${TRIPTYCH_API_KEY:-}
      TRIPTYCH_TRUSTED_PEER_KEY: ${TRIPTYCH_TRUSTED_PEER_KEY:-}
    ports:
      - "127.0.0.1:8000:8000"
    depends_on:
      encoder: {condition: service_healthy}
      llm: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - ./deploy/monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # As a viewer, with no account to log in to.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/triptych.json
    ports:
      - "127.0.0.1:3000:3000"
    volumes:
      - ./deploy/monitoring/grafana-datasources.yaml:/etc/grafana/provisioning/datasources/triptych.yaml:ro
      - ./deploy/monitoring/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/triptych.yaml:ro
      - ./deploy/monitoring/dashboard.json:/etc/grafana/dashboards/triptych.json:ro

volumes:
  cache:
  metrics:
  no-models: # Stays empty. It stands in for MODELS_DIR.
