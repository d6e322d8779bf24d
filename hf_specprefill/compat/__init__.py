"""What depends on transformers' internals: versions, model families, and the per-call view of a model."""
