"""Private. What the services share: settings, errors, gRPC plumbing, checkpoint files and model families."""

from importlib.metadata import PackageNotFoundError, version

try:
    VERSION = version("triptych")
except PackageNotFoundError:  # Run from a checkout, through PYTHONPATH.
    VERSION = "unknown"
