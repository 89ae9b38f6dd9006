"""Private. The gateway: the OpenAI REST schema in, LlmService calls out. It counts nothing."""
