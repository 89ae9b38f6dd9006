"""From a request to the decoder's tokens."""
