"""Transcription with Whisper: a recording is heard window by window, each as a job of the engine."""
