"""Models whose weights stay in GGUF's block formats: their layers, quantising, and reading and writing GGUF files."""
