"""Defaults that are needed before anything heavy is imported."""

DEFAULT_SCORER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
