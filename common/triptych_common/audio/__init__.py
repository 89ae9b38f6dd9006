"""Signal work that both the encoder and the LLM service do on samples."""
