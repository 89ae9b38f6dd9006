# `docker compose up` serves SmolVLM on 127.0.0.1:8000. Set TRIPTYCH_MODEL for another vision model.
name: triptych

x-model: &model
  build: .
  init: true
  restart: unless-stopped
  environment:
    TRIPTYCH_MODEL: ${TRIPTYCH_MODEL:-}
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - cache:/cache

x-checks: &checks
  interval: 5s
  timeout: 10s
  start_period: 30m # The first start downloads the model.

services:
  encoder:
    <<: *model
    command: [encoder]
    healthcheck:
      <<: *checks
      test: [CMD, python, -m, triptych_cli.probe, "127.0.0.1:50051"]

  llm:
    <<: *model
    command: [llm, --encoder, "encoder:50051"]
    healthcheck:
      <<: *checks
      test: [CMD, python, -m, triptych_cli.probe, "127.0.0.1:50052"]

  gateway:
    build: .
    init: true
    restart: unless-stopped
    command: [gateway, --llm, "llm:50052"]
    environment:
      TRIPTYCH_API_KEY: ${TRIPTYCH_API_KEY:-}
    ports:
      - "127.0.0.1:8000:8000"
    depends_on:
      encoder: {condition: service_healthy}
      llm: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]

volumes:
  cache:
