"""How many requests fit, and how fast they run: from a config alone, or from measured steps."""
