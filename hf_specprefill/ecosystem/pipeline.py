"""The "prompt-compression" pipeline task. Importing this registers it."""

from __future__ import annotations

from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

from transformers import AutoModelForCausalLM
from transformers.pipelines import PIPELINE_REGISTRY, Pipeline

from ..defaults import DEFAULT_SCORER

if TYPE_CHECKING:
    from ..compression import Compressor


class PromptCompressionPipeline(Pipeline):
    """The model is the scorer. An input is a text, or a dict with `context` (one text or several) and `question`.

    Arguments are `question`, `pin`, and those of `Compressor.with_options`. A result has the fields of `Compressed`.
    """

    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_feature_extractor = _load_video_processor = False

    @cached_property
    def compressor(self) -> Compressor:
        from ..compression import load_compressor

        return load_compressor(scorer=self.model, scorer_tokenizer=self.tokenizer)

    def __call__(self, inputs: Any, **options: Any) -> Any:
        return super().__call__(inputs, **{**options, "batch_size": 1})  # the scorer reads one text at a time

    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        from ..compression.options import Options

        arguments: dict[str, Any] = {name: options.pop(name) for name in ("question", "pin") if name in options}
        Options().changed(options)
        if "keep" in options or "budget" in options:  # a call's limit replaces the pipeline's, of either kind
            options = {"keep": None, "budget": None, **options}
        return arguments, options, {}

    def preprocess(self, inputs: Any, **arguments: Any) -> dict[str, Any]:
        if not isinstance(inputs, dict):
            return {**arguments, "context": inputs}
        if "context" not in inputs or set(inputs) - {"context", "question", "pin"}:
            raise ValueError(f"an input has the keys context, and perhaps question and pin, not {list(inputs)}")
        return {**arguments, **inputs}

    def _forward(self, arguments: dict[str, Any], **options: Any) -> Any:
        return self.compressor.with_options(**options).compress(**arguments)

    def postprocess(self, result: Any) -> dict[str, Any]:
        return {name: value for name, value in asdict(result).items() if name != "candidates"}


if "prompt-compression" not in PIPELINE_REGISTRY.supported_tasks:
    PIPELINE_REGISTRY.register_pipeline(
        "prompt-compression",
        PromptCompressionPipeline,
        pt_model=AutoModelForCausalLM,
        default={"model": (DEFAULT_SCORER, "main")},
        type="text",
    )
