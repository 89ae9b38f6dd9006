"""The tensor side of a step: the KV cache, the forward pass and sampling."""
