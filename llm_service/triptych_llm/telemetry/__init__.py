"""Request statistics and metrics. They are given plain records, never the engine's objects."""
