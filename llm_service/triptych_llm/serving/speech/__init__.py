"""Transcription with Whisper: a recording is heard window by window, each as a sequence in the engine."""
