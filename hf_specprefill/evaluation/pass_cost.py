"""What a pass over a tree costs, on random weights in the shape of Llama-3.1-8B. It says nothing of acceptance."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..compat.versions import CACHE
from ..kernels.layout import Layout, Segment
from ..kernels.packed import PackedModel
from ..kernels.reference import AttentionRule, Scoring
from .machine import Bandwidth, hardware, interleaved, weight_bytes
from .speed_report import markdown

FORMAT, VERSION = "hf_specprefill.pass_cost", 1
SHAPE = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 1 << 18,
}
BASELINES = ("sdpa", "flex_attention")

_REPEATS = 5

Row = dict[str, float | None]


class PassCost:
    def __init__(self, device: torch.device, layers: int, baselines: Sequence[str]) -> None:
        if unknown := set(baselines) - set(BASELINES):
            raise ValueError(f"the baseline {unknown.pop()!r} is not one of {', '.join(BASELINES)}")
        self._device, self._baselines = device, baselines
        with device:
            config = LlamaConfig(**SHAPE, num_hidden_layers=layers)
            self._model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        self.backend = PackedModel(self._model).backend
        self.bandwidth = Bandwidth(device).measure()

    @torch.no_grad()
    def measure(self, context: int, sizes: Sequence[int]) -> Iterator[Row]:
        """Milliseconds for each tree size, with None for a baseline that ran out of memory."""
        self._model.set_attn_implementation("sdpa")
        packed = PackedModel(self._model)
        packed.cache.reserve(context + max(sizes))
        packed.extend([0])
        for buffers in packed.cache.layers.values():
            for buffer in buffers:
                buffer.normal_()
        packed.cache.lengths[0] = context
        read = weight_bytes(self._model) + packed.cache.used_bytes()
        single = None
        for size in sizes:
            segment = Segment(0, context, size, [(node - 1) // 2 for node in range(size)])
            seconds = interleaved(self._contenders(packed, segment), self._device, _REPEATS)
            single = seconds["ours"] if size == 1 else single
            names = ["ours", *self._baselines, "attention_ours", "attention_sdpa"]
            yield {
                "context": context,
                "nodes": size,
                **{f"{name}_ms": 1e3 * seconds[name] if name in seconds else None for name in names},
                "against_one_token": single and seconds["ours"] / single,
                "share_of_bandwidth": read / seconds["ours"] / self.bandwidth,
            }

    def _contenders(self, packed: PackedModel, segment: Segment) -> dict[str, Callable[[], object]]:
        model, size, end = self._model, segment.count, segment.past + segment.count
        positions = [segment.past + depth for depth in segment.depths]
        visible = segment.visible(range(size), range(end), None, self._device)
        inputs = torch.tensor([range(size), positions], device=self._device)
        # A single token needs no mask, and stock generation gives it none.
        masks: dict[str, Any] = {"sdpa": visible[None, None] if size > 1 else None}
        if "flex_attention" in self._baselines:
            masks["flex_attention"] = create_block_mask(lambda b, h, q, k: visible[q, k], 1, 1, size, end, self._device)

        def stock(implementation: str) -> Tensor:
            model.config._attn_implementation = implementation
            cache = DynamicCache(config=model.config)
            for layer, (keys, values) in zip(cache.layers, packed.cache.layers.values(), strict=True):
                layer.lazy_initialization(keys, values)
                layer.keys, layer.values = keys[:, :, : segment.past], values[:, :, : segment.past]
            return model(inputs[:1], masks[implementation], inputs[1:], **{CACHE: cache}).logits

        heads, buffers = model.model.layers[0].self_attn, packed.cache.layers[0]
        query = torch.randn(size, model.config.num_attention_heads, heads.head_dim).to(buffers[0])
        new = query[:, : model.config.num_key_value_heads].contiguous()
        as_stock = [query.transpose(0, 1)[None], *(buffer[:, :, :end] for buffer in buffers), masks["sdpa"]]
        layout, rule = Layout([segment]), AttentionRule(heads.scaling)
        return {
            "ours": lambda: packed.run(range(size), positions, [segment], None),
            **{name: functools.partial(stock, name) for name in self._baselines},
            "attention_ours": lambda: packed.backend.attend(query, new, new, buffers, layout, rule),
            "attention_sdpa": lambda: sdpa_attention_forward(heads, *as_stock, scaling=heads.scaling),
        }

    def header(self, context: int) -> dict[str, Any]:
        """A report with no rows yet. Scoring is measured on `context` tokens."""
        return {
            "format": FORMAT,
            "format_version": VERSION,
            "hardware": hardware(self._device),
            "backend": self.backend.name,
            "layers": self._model.config.num_hidden_layers,
            "bandwidth": self.bandwidth,
            "scoring": {"context": context, "added_bytes": self._scoring_bytes(context)},
            "rows": [],
        }

    def _scoring_bytes(self, context: int) -> int | None:
        """The GPU memory that scoring one layer adds, for 64 rows of every head. None on other devices."""
        if self._device.type != "cuda":
            return None
        config = self._model.config
        shapes = (config.num_attention_heads, 64), (config.num_key_value_heads, context)
        queries, keys = (torch.randn(*shape, config.head_dim, device=self._device).bfloat16() for shape in shapes)
        torch.cuda.reset_peak_memory_stats(self._device)
        before = torch.cuda.memory_allocated(self._device)
        self.backend.score(queries, keys, AttentionRule(0.1), Scoring(range(len(queries)), pooling=13, across="max"))
        return torch.cuda.max_memory_allocated(self._device) - before


def render(report: dict[str, Any]) -> str:
    def cell(value: float | None) -> str:
        return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)

    title = (
        f"Random bf16 weights shaped like Llama-3.1-8B, {report['layers']} layers, on {report['hardware']} "
        f"({report['backend']}; memory reads at {report['bandwidth'] / 1e9:.0f} GB/s). Attention is one layer's."
    )
    header = [name.replace("_", " ") for name in report["rows"][0]]
    parts = [title, markdown([header, *([*map(cell, row.values())] for row in report["rows"])])]
    if (added := report["scoring"]["added_bytes"]) is not None:
        parts.append(f"Scoring {report['scoring']['context']:,} tokens adds {added / 1e6:.0f} MB.")
    return "\n\n".join(parts)
