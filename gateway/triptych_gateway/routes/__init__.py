"""The HTTP endpoints. A handler parses its body, calls an LLM service and formats the reply."""
