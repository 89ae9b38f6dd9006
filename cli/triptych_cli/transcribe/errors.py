"""The failure of one recording."""


class RecordingFailed(Exception):
    """One recording has no transcript, but the next may. What would fail for every one is a StartupError."""
