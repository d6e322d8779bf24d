"""What a pass over a tree costs, on random weights in the shape of Llama-3.1-8B. It says nothing of acceptance."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..compat.versions import CACHE
from ..engine.cache.state import KeyValueForm, KeyValues, SequenceState
from ..engine.engine import Engine
from ..engine.passes import Pass
from ..kernels.buffers import Buffers
from ..kernels.layout import Layout
from ..kernels.reference import AttentionRule, Scoring
from ..tree import DraftTree
from .machine import Bandwidth, hardware, interleaved, state_bytes, weight_bytes
from .speed_report import markdown
from .step_cost import step_seconds

FORMAT, VERSION = "hf_specprefill.pass_cost", 1
SHAPE = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 1 << 18,
}
BASELINES = ("sdpa", "flex_attention", "compiled")

_REPEATS = 5
_STEP_NODES, _LONGEST_STEP_CONTEXT = 32, 32_768  # past this, stock's mask for a static cache takes many gigabytes
_QUEUED = 8  # passes that are launched without waiting, so that the host's share of each is hidden

Row = dict[str, float | None]


class PassCost:
    def __init__(self, device: torch.device, layers: int, baselines: Sequence[str]) -> None:
        if unknown := set(baselines) - set(BASELINES):
            raise ValueError(f"the baseline {unknown.pop()!r} is not one of {', '.join(BASELINES)}")
        self._device, self._baselines = device, [name for name in baselines if name != "compiled"]
        self._times_steps = "compiled" in baselines
        with device:
            config = LlamaConfig(**SHAPE, num_hidden_layers=layers)
            self._model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        self._engine = Engine(self._model)
        self.backend = self._engine.backend
        self.bandwidth = Bandwidth(device).measure()

    def _random_state(self, context: int, room: int) -> SequenceState:
        config, capacity = self._model.config, context + room
        state = SequenceState(np.zeros(context, np.int64), capacity=capacity)
        form = KeyValueForm(
            config.num_key_value_heads, config.head_dim, config.head_dim, torch.bfloat16, self._model.device
        )
        for index in range(config.num_hidden_layers):
            state.layers[index] = KeyValues(form, capacity)
            for buffer in state.layers[index].tensors:
                buffer.normal_()
        return state

    @torch.no_grad()
    def measure_step(self, context: int) -> Row | None:
        """Milliseconds for whole steps of `generate`, if compiled stock is a baseline and this context allows it."""
        if not self._times_steps or context > _LONGEST_STEP_CONTEXT:
            return None
        batch, tree = Pass(), DraftTree([0] * _STEP_NODES, list(range(-1, _STEP_NODES - 1)))
        batch.add_tree(self._random_state(context, _STEP_NODES), tree, context)
        queued = {"ours": lambda: [self._engine.run(batch) for _ in range(_QUEUED)]}
        on_device = interleaved(queued, self._device, 3)["ours"] / _QUEUED
        batch.states.clear()
        self._model.config._attn_implementation = "sdpa"
        seconds, is_captured = step_seconds(self._model, context, _STEP_NODES)
        seconds["host"] = seconds["tree"] and seconds["tree"] - on_device
        row = {f"{name}_ms": value and 1e3 * value for name, value in seconds.items()}
        return {"context": context, **row, "captured": is_captured}

    @torch.no_grad()
    def measure(self, context: int, sizes: Sequence[int]) -> Iterator[Row]:
        """Milliseconds for each tree size, with None for a baseline that ran out of memory."""
        state = self._random_state(context, max(sizes))
        read = weight_bytes(self._model) + state_bytes(state)
        single = None
        for size in sizes:
            tree = DraftTree(list(range(size)), [(node - 1) // 2 for node in range(size)])
            seconds = interleaved(self._contenders(state, tree), self._device, _REPEATS)
            single = seconds["ours"] if size == 1 else single
            names = ["ours", *self._baselines, "attention_ours", "attention_sdpa"]
            yield {
                "context": context,
                "nodes": size,
                **{f"{name}_ms": 1e3 * seconds[name] if name in seconds else None for name in names},
                "against_one_token": single and seconds["ours"] / single,
                "share_of_bandwidth": read / seconds["ours"] / self.bandwidth,
            }

    def _contenders(self, state: SequenceState, tree: DraftTree) -> dict[str, Callable[[], object]]:
        batch = Pass()
        batch.add_tree(state, tree, state.length)
        model, (segment,), size, end = self._model, batch.segments, len(tree), state.length + len(tree)
        layers = [[buffer[None] for buffer in layer.tensors] for layer in state.layers.values()]
        visible = segment.visible(range(size), range(end), None, self._device)
        inputs = torch.tensor([batch.tokens, batch.positions], device=self._device)
        # A single token needs no mask, and stock generation gives it none.
        masks: dict[str, Any] = {"sdpa": visible[None, None] if size > 1 else None}
        if "flex_attention" in self._baselines:
            masks["flex_attention"] = create_block_mask(lambda b, h, q, k: visible[q, k], 1, 1, size, end, self._device)

        def stock(implementation: str) -> Tensor:
            model.config._attn_implementation = implementation
            cache = DynamicCache(config=model.config)
            for layer, (keys, values) in zip(cache.layers, layers, strict=True):
                layer.lazy_initialization(keys, values)
                layer.keys, layer.values = keys[:, :, : segment.past], values[:, :, : segment.past]
            return model(inputs[:1], masks[implementation], inputs[1:], **{CACHE: cache}).logits

        attention, buffers = model.model.layers[0].self_attn, layers[0]
        query = torch.randn(size, model.config.num_attention_heads, attention.head_dim).to(buffers[0])
        new = query[:, : model.config.num_key_value_heads].contiguous()
        as_stock = [query.transpose(0, 1)[None], *(buffer[:, :, :end] for buffer in buffers), masks["sdpa"]]
        caches = [Buffers(*state.layers[0].tensors)]
        layout, rule = Layout([segment]), AttentionRule(attention.scaling)
        return {
            "ours": lambda: self._engine.run(batch).logits,
            **{name: functools.partial(stock, name) for name in self._baselines},
            "attention_ours": lambda: self.backend.attend(query, new, new, caches, layout, rule),
            "attention_sdpa": lambda: sdpa_attention_forward(attention, *as_stock, scaling=attention.scaling),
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
            "versions": {name: version(name) for name in ("torch", "transformers", "hf_specprefill")},
            "rows": [],
            "steps": [],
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

    def table(rows: list[Row]) -> str:
        return markdown([[name.replace("_", " ") for name in rows[0]], *([*map(cell, row.values())] for row in rows)])

    title = (
        f"Random bf16 weights shaped like Llama-3.1-8B, {report['layers']} layers, on {report['hardware']} "
        f"({report['backend']}; memory reads at {report['bandwidth'] / 1e9:.0f} GB/s). Attention is one layer's."
    )
    versions = ", ".join(f"{name} {number}" for name, number in report.get("versions", {}).items())
    parts = [title, table(report["rows"])]
    if steps := report.get("steps"):
        parts.append(
            f"Whole steps of generate. A tree has {_STEP_NODES} nodes, and the host's time is that of its step."
        )
        parts.append(table(steps))
    if (added := report["scoring"]["added_bytes"]) is not None:
        parts.append(f"Scoring {report['scoring']['context']:,} tokens adds {added / 1e6:.0f} MB.")
    return "\n\n".join(filter(None, [*parts, versions]))
