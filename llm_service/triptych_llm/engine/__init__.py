"""The engine: its step, and the thread and queues around it."""
