"""Answers that have a form: response formats and tool calls."""
