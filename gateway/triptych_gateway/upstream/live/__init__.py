"""The client of TranscribeLive, whose sessions outlive their replicas."""
