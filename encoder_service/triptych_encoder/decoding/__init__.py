"""From a file's bytes to pictures and samples. `sources` is the way in, and everything here blocks."""
