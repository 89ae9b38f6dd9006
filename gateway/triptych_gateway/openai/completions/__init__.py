"""The Completions API, which continues a prompt with no chat template."""
