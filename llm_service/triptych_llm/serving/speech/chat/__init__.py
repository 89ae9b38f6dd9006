"""Transcription by a model that also chats: each window is a prompt, and its text the answer."""
