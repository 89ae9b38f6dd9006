"""Logs, the usage log, Prometheus metrics and OpenTelemetry traces."""
