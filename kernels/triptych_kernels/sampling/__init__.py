"""The sampler's operations on logits, in plain PyTorch. Every backend has these, unless it has faster ones."""
