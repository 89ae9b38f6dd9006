"""Private. The gateway: an OpenAI-compatible REST API in front of the LLM services.

It translates JSON to and from protobuf, and fetches media URLs. It has no tokenizer, so every token count comes from an
LLM service.
"""
