"""Who runs in each step, and in which KV blocks. Integers only: no tensors, no gRPC, no threads."""
