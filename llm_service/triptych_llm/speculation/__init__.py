"""Drafts: guesses at an output's next tokens, which one step can verify together."""
