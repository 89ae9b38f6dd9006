"""Decoders, written against the kernel interface."""
