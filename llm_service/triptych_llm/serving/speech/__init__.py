"""Transcription of a recording. What Whisper and chat models share is here: its speech, its words and the events."""
