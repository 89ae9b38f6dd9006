"""Transcription of audio while it is spoken, by hearing it again as it grows."""
