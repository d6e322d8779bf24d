"""Defaults that are needed before anything heavy is imported."""

DEFAULT_SCORER = "HuggingFaceTB/SmolLM2-135M-Instruct"
