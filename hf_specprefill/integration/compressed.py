"""Compressed prompts in `generate`. Only the forward pass sees them; everything else sees the caller's prompt."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, MaxLengthCriteria, PreTrainedModel, StoppingCriteriaList

from ..compat.versions import CACHE
from ..decoding.stats import Stats

if TYPE_CHECKING:
    from ..compression import CompressedPrompt, Compressor


def compress_rows(
    compressor: Compressor, question: Any, input_ids: Tensor, arguments: dict[str, Any], stats: Stats
) -> list[CompressedPrompt] | None:
    """Each row's compressed prompt, or None if they all pass through unchanged."""
    config, cache, mask = arguments["generation_config"], arguments.get(CACHE), arguments.get("attention_mask")
    if "encoder_outputs" in arguments:
        raise ValueError("a prompt compressor needs a decoder-only model: use compressor.compress() on the text")
    if cache is not None and getattr(cache, "_is_user_defined", False) and cache.get_seq_length():
        raise ValueError("a prompt compressor cannot be combined with a filled cache")
    copies = max(config.num_beams, config.num_return_sequences)
    questions = [question] * (len(input_ids) // copies) if question is None or isinstance(question, str) else question
    if not isinstance(questions, list | tuple) or len(questions) * copies != len(input_ids):
        raise ValueError("question must be a string, or a list with one string for each row")

    new_tokens, prompts = config.max_length - input_ids.shape[1], []
    for row, asked in zip(range(0, len(input_ids), copies), questions, strict=True):
        tokens = input_ids[row] if mask is None else input_ids[row][mask[row].to(input_ids.device).bool()]
        prompts.append(compressor.compress_ids(tokens.tolist(), question=asked, new_tokens=new_tokens))
    reports = [prompt.report for prompt in prompts]
    if all(report is None for report in reports):
        return None
    stats.compression = reports[0] if len(reports) == 1 else reports

    # The warning about the model's number of positions should count what the model reads.
    read = max(prompt.positions[-1] + 1 if prompt.positions else len(prompt.token_ids) for prompt in prompts)
    for place, criterion in enumerate(criteria := arguments["stopping_criteria"]):
        if type(criterion) is MaxLengthCriteria and criterion.max_position_embeddings:
            limit = criterion.max_position_embeddings + input_ids.shape[1] - read
            criteria[place] = MaxLengthCriteria(criterion.max_length, limit)
    return [prompt for prompt in prompts for _ in range(copies)]


def run_stock_compressed(
    model: PreTrainedModel, method: str, input_ids: Tensor, arguments: dict[str, Any], prompts: list[CompressedPrompt]
) -> Any:
    """Run a stock decoding method on the compressed prompts, while processors and criteria see the caller's."""
    config = copy.copy(arguments["generation_config"])
    width = max(len(prompt.token_ids) for prompt in prompts)
    config.max_length -= input_ids.shape[1] - width

    def padded(rows: list[list[int]]) -> Tensor:
        return input_ids.new_tensor([[0] * (width - len(row)) + row for row in rows])

    def restore(ids: Tensor) -> Tensor:
        # Beam search shows several candidates for each prompt, and returns fewer; a prompt's rows stay together.
        originals = input_ids[torch.arange(len(ids), device=input_ids.device) * len(input_ids) // len(ids)]
        return torch.cat([originals, ids[:, width:]], 1)

    class Processors(LogitsProcessorList):
        def __call__(self, ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
            return super().__call__(restore(ids), scores, **kwargs)

    class Criteria(StoppingCriteriaList):
        max_length = config.max_length

        def __call__(self, ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
            return super().__call__(restore(ids), scores, **kwargs)

    short = padded([list(prompt.token_ids) for prompt in prompts])
    replacements = {
        "generation_config": config,
        "logits_processor": Processors(arguments["logits_processor"]),
        "stopping_criteria": Criteria(arguments["stopping_criteria"]),
        "attention_mask": padded([[1] * len(prompt.token_ids) for prompt in prompts]),
        "position_ids": padded([list(prompt.positions or range(len(prompt.token_ids))) for prompt in prompts]),
        "inputs_tensor": short,
    }
    if any(prompt.positions for prompt in prompts) and "position_ids" not in arguments:
        raise ValueError('this model takes no position ids, so it needs a compressor with positions="contiguous"')
    arguments = {name: replacements.get(name, value) for name, value in arguments.items()}
    if getattr(arguments.get(CACHE), "_is_user_defined", False):
        arguments[CACHE] = copy.deepcopy(arguments[CACHE])  # the caller's empty cache stays empty
    output = getattr(type(model), method)(model, short, **arguments)
    if isinstance(output, Tensor):
        return restore(output)
    return type(output)(**{**{k: v for k, v in output.items() if k != CACHE}, "sequences": restore(output.sequences)})
