"""The ASGI middleware around every route: API keys, body limits, cancellation, request ids and telemetry."""
