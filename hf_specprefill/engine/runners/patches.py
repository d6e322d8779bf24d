"""What runs in a view in place of the model's own attention, convolutions, recurrences and experts.

Everything else in a layer treats each token alone, so it does not matter to it how the tokens of a pass are packed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from ...compat.versions import SWITCHES_EXPERTS
from ...errors import Unsupported
from ...kernels.buffers import Buffers
from ...kernels.cpu.backend import NativeBackend
from ...kernels.experts import run_experts
from ...kernels.layout import Layout, upload
from ...kernels.matrix import Matrix
from ...kernels.operands import FORMATS, is_readable
from ...kernels.recurrence import RecurrentBuffers, Steps
from ...kernels.reference import AttentionRule, TorchBackend
from ...models.families import has_plain_experts, is_listed, narrow_cache_dtype
from ...models.layers import CONVOLUTION, DELTA_RULE, MAMBA_SCAN, Layer, has_latent_attention, text_config
from ..cache.recurrent import RecurrentForm, Site
from ..cache.state import KeyValueForm
from ..passes import Pass
from .view import View, may_get_kernels, shallow_copy

ATTENTION = "attention"

FEW_TOKENS = 8  # up to here, gathering each token's experts is cheaper on a GPU than sorting the tokens by expert

# Arguments that models pass through to their attention function and that do not change its result.
_INERT = frozenset(
    """
    cache_position logits_to_keep output_attentions output_hidden_states output_router_logits position_ids return_dict
    use_cache
    """.split()  # noqa: SIM905
)


@dataclass
class Running:
    """A pass on its way through the model, and what it has collected so far."""

    batch: Pass
    layout: Layout
    attend: Callable[[int, Tensor, Tensor, Tensor, AttentionRule], Tensor] | None = None
    """In a static pass, attention that finds the keys and values of a layer through tables on the device."""
    visited: list[Site] = field(default_factory=list)
    hidden_states: dict[int, Tensor] = field(default_factory=dict)
    queries: dict[int, tuple[Tensor, AttentionRule]] = field(default_factory=dict)

    def memories(self, site: Site, form: RecurrentForm) -> list[RecurrentBuffers]:
        self.visited.append(site)
        return self.batch.memories(site, form)


# The model's code stands between a pass and the functions below. Threads share a view, so a pass is not kept there.
RUNNING: ContextVar[Running] = ContextVar("running pass")


class PassEnded(Exception):
    """All that the pass was asked for has been computed."""


def sites_of(layers: list[Layer]) -> list[Site]:
    """Where a pass has to come by, in sorted order. If it misses one, tokens may have met in the model's own code."""
    sites = []
    for index, layer in enumerate(layers):
        functions = layer.source is not None and ATTENTION, layer.convolves and CONVOLUTION, layer.recurrence
        sites += [(index, function) for function in functions if function]
    return sorted(sites)


class Patches:
    """It holds no module, so the view that refers to it forms no cycle."""

    def __init__(self, model: PreTrainedModel, layers: list[Layer], backend: TorchBackend) -> None:
        self._layers, self._backend, self._cache_dtype = layers, backend, narrow_cache_dtype(model)
        # Stock SDPA attention drops the soft cap where it accepts it at all, and stock is what we have to equal.
        self._applies_softcap = text_config(model.config)._attn_implementation != "sdpa"
        # A window may be applied by the mask alone. For a model that is not listed, the probe shows whether it is.
        self._needs_window_argument = is_listed(model)

    def view(self, model: PreTrainedModel) -> View:
        view = View(model, self._attend)
        for module in view.copies:
            own = sys.modules.get(type(module).__module__)
            recurrences: dict[str, Any] = {
                DELTA_RULE: partial(self._delta_rule, own),
                MAMBA_SCAN: partial(self._mamba_scan, own),
            }
            view.replace_functions(module, {CONVOLUTION: self._convolve, **recurrences})
            if forward := (self._backend.linear_forward if may_get_kernels(module) else self._experts_forward)(module):
                view.replace_forward(module, forward)
            if has_latent_attention(module):
                vars(module)["expand_kv"] = _keep_latent
            if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
                vars(module).update(attn_temperature_tuning=False, _specprefill_scales_queries=True)
        return view

    def _attend(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        *,
        scaling: float | None = None,
        dropout: float = 0.0,
        sliding_window: int | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        """`query`, `key` and `value` are [1, heads, tokens, head_dim], and hold the new tokens only."""
        running, index = RUNNING.get(), module.layer_idx
        unknown = [name for name, given in others.items() if name not in _INERT and given is not None]
        if unknown or dropout or attention_mask is not None:
            raise Unsupported(f"the model's attention takes {', '.join(unknown) or 'dropout or its own mask'}")
        if index >= len(self._layers) or (source := (layer := self._layers[index]).source) is None:
            raise Unsupported("the model runs more attention layers than its config has")
        is_stated = sliding_window is not None or (self._needs_window_argument and not layer.is_chunked)
        if is_stated and sliding_window != layer.window:
            raise Unsupported("the model's attention and its cache disagree about the sliding window")
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        rule = AttentionRule(scale, layer.window, softcap if self._applies_softcap else None, s_aux, layer.is_chunked)
        if "_specprefill_scales_queries" in vars(module):
            query = _scaled_by_column(query, module, running.batch)
        if layer.latent_dim:
            query, value_weights = _absorb(query, module)
        dtype = value.dtype
        # Under autocast, the rotary embedding has widened the queries and keys, and stock attention narrows them again.
        if self._cache_dtype is not None or query.dtype != dtype:
            query, key, value = (x.to(self._cache_dtype or dtype) for x in (query, key, value))
        # A layer that shares another's keys and values is given the same new ones, and writes them once more.
        form = KeyValueForm.of(key[0], value[0])
        caches = [state.buffers(source, form) for state in running.batch.states]
        queries, keys, values = (x[0].transpose(0, 1) for x in (query, key, value))
        running.visited.append((index, ATTENTION))
        if index in running.batch.options.observed:
            running.queries[index] = query[0], rule
        if index + 1 == running.batch.options.depth:
            _store(keys, values, caches, running.layout)
            raise PassEnded
        if running.attend is None:
            out = self._backend.attend(queries, keys, values, caches, running.layout, rule)
        else:
            out = running.attend(source, queries, keys, values, rule)
        if layer.latent_dim:
            out = (out[..., : layer.latent_dim].transpose(0, 1).to(value_weights) @ value_weights.mT).transpose(0, 1)
        return out[None].to(dtype), None

    def _convolve(
        self, conv1d: Any, x: Tensor, cache: None, layer_idx: int, activation: str | None = None, **_: Any
    ) -> Tensor:
        """`x` is [1, channels, tokens]."""
        running, form = RUNNING.get(), RecurrentForm.of_convolution(conv1d.weight, x.dtype, x.device)
        memories = running.memories((layer_idx, CONVOLUTION), form)
        out = self._backend.convolve(x[0].T, conv1d.weight, conv1d.bias, memories, running.layout).T[None]
        return out if activation is None else ACT2FN[activation](out)

    def _recur(self, site: Site, steps: Steps, scan: Callable[[slice, Tensor], tuple[Tensor, Tensor]]) -> Tensor:
        """On an accelerator, long prefills go to `scan`: the model's own function, which may be one fused kernel.

        It is given a chain's tokens and the state before them, and returns their outputs and the state after them.
        """
        (_, n_key_heads, key_dim), (_, n_heads, value_dim) = steps.keys.shape, steps.values.shape
        form = RecurrentForm.of_recurrence(n_heads, n_key_heads, key_dim, value_dim, steps.keys.device)
        running = RUNNING.get()
        memories = running.memories(site, form)
        recur, segments = partial(self._backend.recur, is_delta=site[1] == DELTA_RULE), running.layout.segments
        if steps.keys.is_cpu or not any(segment.is_long_chain for segment in segments):
            return recur(steps, memories=memories, layout=running.layout)
        outputs, first = [], 0
        for segment, memory in zip(segments, memories, strict=True):
            tokens, first = slice(first, first + segment.count), first + segment.count
            if segment.is_long_chain and memory.record is None:
                out, state = scan(tokens, memory.committed)
                memory.next.copy_(state)
            else:
                out = recur(Steps(*(x[tokens] for x in steps)), memories=[memory], layout=Layout([segment]))
            outputs.append(out.float())
        return torch.cat(outputs)

    def _delta_rule(
        self,
        modeling: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """The tensors are [1, tokens, heads, ...]. The layer is not named, but its convolution has just run."""
        queries, keys, *others = (x[0].float() for x in (query, key, value, g, beta))
        if use_qk_l2norm_in_kernel:
            queries, keys = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (queries, keys))
        steps = Steps(queries * queries.shape[-1] ** -0.5, keys, *others)

        def scan(tokens: slice, state: Tensor) -> tuple[Tensor, Tensor]:
            out, state = getattr(modeling, DELTA_RULE)(
                *(x[:, tokens] for x in (query, key, value)),
                g=g[:, tokens],
                beta=beta[:, tokens],
                initial_state=state[None],
                output_final_state=True,
                use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            )
            return out[0], state[0]

        return self._recur((RUNNING.get().visited[-1][0], DELTA_RULE), steps, scan)[None].to(query.dtype), None

    def _mamba_scan(
        self, modeling: Any, module: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: None, **_: Any
    ) -> Tensor:
        """The tensors are [1, tokens, size]."""
        values = x[0].float().unflatten(1, (module.num_heads, -1))
        queries, keys = (part[0].float().unflatten(1, (module.n_groups, -1)) for part in (c, b))
        rates = nn.functional.softplus(dt[0].float() + module.dt_bias)
        steps = Steps(queries, keys, values, -module.A_log.float().exp() * rates, rates)

        def scan(tokens: slice, state: Tensor) -> tuple[Tensor, Tensor]:
            out, state = modeling.mamba2_chunk_scan(
                x[:, tokens].unflatten(2, (module.num_heads, -1)),
                dt[:, tokens],
                -module.A_log.float().exp(),
                *(part[:, tokens].unflatten(2, (module.n_groups, -1)) for part in (b, c)),
                chunk_size=module.chunk_size,
                dt_bias=module.dt_bias,
                dt_softplus=True,
                initial_states=state.mT.contiguous()[None],
                return_final_states=True,
            )
            return out[0], state[0].mT

        out = self._recur((module.layer_idx, MAMBA_SCAN), steps, scan) + values * module.D[:, None]
        return out.flatten(1)[None].to(x.dtype)

    def _experts_forward(self, module: Any) -> Any:
        if "forward" in vars(module):
            return None
        if type(module).__name__ == "Llama4TextExperts":
            return partial(_routed_llama4_experts, shallow_copy(module))
        if isinstance(self._backend, NativeBackend) and has_plain_experts(module):
            return partial(_native_experts, self._backend, shallow_copy(module))
        if SWITCHES_EXPERTS and has_plain_experts(module) and module.config._experts_implementation == "grouped_mm":
            batched = shallow_copy(
                module, config=shallow_copy(module.config, _experts_implementation_internal="batched_mm")
            )
            return partial(_experts_by_size, shallow_copy(module), batched)
        return None


def _store(keys: Tensor, values: Tensor, caches: list[Buffers], layout: Layout) -> None:
    """Write the new keys and values [tokens, kv_heads, head_dim] to the caches, as attention would have."""
    counts = [segment.count for segment in layout.segments]
    for segment, cache, *parts in zip(layout.segments, caches, keys.split(counts), values.split(counts), strict=True):
        cache.write(segment.past, *(part.transpose(0, 1) for part in parts))


def _keep_latent(latent: Tensor, rotary_key: Tensor) -> tuple[Tensor, Tensor]:
    """Latent attention has one key for all heads, which is also its value."""
    key = torch.cat([latent, rotary_key], -1)
    return key, key


def _absorb(query: Tensor, module: Any) -> tuple[Tensor, Tensor]:
    """Queries that meet the latent keys directly, and each head's matrix from a mixture of latents to its output.

    The keys and values are linear in the latent, so they need never be made (DeepSeek-V2, arXiv 2405.04434).
    """
    projection, dtype = module.kv_b_proj, torch.float32 if query.is_cpu else query.dtype
    if type(projection) is nn.Linear and type(projection.weight) is nn.Parameter and not projection.weight.is_meta:
        weight = projection.weight
    else:  # a layer that is adapted, quantised or offloaded shows its matrix when applied to the identity
        weight = projection(torch.eye(module.kv_lora_rank, dtype=query.dtype, device=query.device)).T
    size = module.qk_nope_head_dim
    key_weights, value_weights = weight.to(dtype).unflatten(0, (query.shape[1], -1)).tensor_split([size], 1)
    return torch.cat(
        [(query[0, ..., :size].to(dtype) @ key_weights).to(query.dtype)[None], query[..., size:]], -1
    ), value_weights


def _scaled_by_column(query: Tensor, module: Any, batch: Pass) -> Tensor:
    """Llama 4 scales a query by its column in stock generation's batch, which counts the padding."""
    columns = [
        state.n_padding + segment.past + depth
        for state, segment in zip(batch.states, batch.segments, strict=True)
        for depth in segment.depths
    ]
    steps = ((upload(columns, query.device) + 1.0) / module.floor_scale).floor()
    return (query * (steps.log1p() * module.attn_scale + 1)[:, None]).to(query.dtype)


def _native_experts(
    backend: NativeBackend, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    weights = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    if not all(is_readable(weight) and weight.dtype == hidden_states.dtype for weight in weights):
        return module.forward(hidden_states, top_k_index, top_k_weights)
    up, down = (
        partial(
            backend.grouped_multiply,
            Matrix(one.flatten(0, 1), FORMATS[one.dtype], len(one) * one.shape[1], one.shape[2]),
            one.shape[1],
        )
        for one in weights
    )
    activate = module._apply_gate if module.has_gate else module.act_fn
    return run_experts(hidden_states, top_k_index, top_k_weights, up, activate, down)


def _experts_by_size(grouped: Any, batched: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    is_small = not hidden_states.is_cpu and len(hidden_states) <= FEW_TOKENS
    return (batched if is_small else grouped).forward(hidden_states, *args, **kwargs)


def _routed_llama4_experts(module: Any, hidden_states: Tensor) -> Tensor:
    """Llama 4 gives every expert every token, as zeros where it is not routed there. Those give zeros."""
    if not hidden_states.is_cpu:  # finding the others would wait for the device
        return module.forward(hidden_states)
    inputs = hidden_states.view(len(module.gate_up_proj), -1, module.hidden_size)
    out, is_routed = torch.zeros_like(inputs), inputs.any(-1)
    for expert in is_routed.any(-1).nonzero()[:, 0].tolist():
        gate, up = (inputs[expert, is_routed[expert]] @ module.gate_up_proj[expert]).chunk(2, -1)
        out[expert, is_routed[expert]] = ((up * module.act_fn(gate)) @ module.down_proj[expert]).to(out.dtype)
    return out.flatten(0, 1)
