"""The parts that models are composed of: attention, MLPs, norms, rotary embeddings and linear layers."""
