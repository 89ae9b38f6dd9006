"""Transcription by Whisper: a recording is cut into passages, which are heard in windows of 30 seconds."""
