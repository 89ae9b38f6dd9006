"""Transcription, by Whisper or by a chat model: a recording is heard in windows, each a sequence in the engine."""
