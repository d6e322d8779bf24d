"""The OpenAI-compatible server of transformers, with our engine in its model process."""
