"""A model's thinking: how it is marked, and how it is told from the answer."""
