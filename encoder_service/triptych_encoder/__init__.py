"""Private. The encoder service: media in, embedding rows out."""
