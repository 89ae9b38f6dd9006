"""Private. The LLM service: prompts in, tokens out, over a paged KV cache."""
