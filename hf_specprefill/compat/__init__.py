"""What depends on the release of transformers or on wrappers around a model: options, loading and versions."""
