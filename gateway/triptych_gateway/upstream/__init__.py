"""The client of the LLM services: which replica serves which model, routing by content, and retries."""
