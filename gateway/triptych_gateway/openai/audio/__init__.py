"""The transcription and translation APIs."""
