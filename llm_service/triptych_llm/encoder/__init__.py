"""The calling side of the encoder service."""
