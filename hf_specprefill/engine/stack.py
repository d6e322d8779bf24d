"""Running a pass of a Llama-style model as one native call, between its embedding and its output layer."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.quantisers import all_stored_tensors
from ..errors import Unsupported
from ..kernels.cpu.backend import NativeBackend
from ..kernels.layout import Layout
from ..kernels.matrix import Matrix, has_block_layers
from ..kernels.operands import FORMATS, operand, optional_operand
from ..kernels.reference import AttentionRule
from ..models.decoder import Decoder, Projection, attention_windows, describe_decoder
from ..models.families import layer_windows, narrow_cache_dtype
from .forward import ModelForward, with_slots
from .passes import Pass, PassResult
from .state import KeyValueForm, SequenceState
from .view import shallow_copy


class _Binding(NamedTuple):
    """The native stack for the weights as they lay at one moment. It does not keep them alive."""

    handle: Any
    addresses: list[int]
    sizes: list[int]
    n_heads: list[int]
    forms: list[KeyValueForm]


class NativeStack:
    def __init__(
        self,
        decoder: Decoder,
        windows: list[int | None],
        backend: NativeBackend,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        self._decoder, self._backend, self.cache_dtype = decoder, backend, cache_dtype
        self._rules = [
            AttentionRule(layer.scale, window) for layer, window in zip(decoder.layers, windows, strict=True)
        ]
        modules = [decoder.final_norm]
        for layer in decoder.layers:
            modules += [*layer.norms.values(), *(projection.module for projection in layer.projections.values())]
        self._parameters = [module._parameters.values() for module in modules]
        self._binding: _Binding | None = None

    @classmethod
    def of(cls, model: Any, backend: NativeBackend) -> NativeStack | None:
        """The stack of a model that nothing watches, or None unless it computes what the model's own code does."""
        if (decoder := describe_decoder(model)) is None or attention_windows(model) != layer_windows(model.config):
            return None
        stack = cls(decoder, attention_windows(model), backend, narrow_cache_dtype(model))
        try:
            stack._bind()
            return stack if _agrees_with_model(model, backend) else None
        except (Unsupported, ValueError):  # the kernels cannot read some weight, or the shapes do not fit together
            return None

    def _bind(self) -> tuple[_Binding, list[torch.UntypedStorage]]:
        """The stack for the weights where they lie now, and their storage, which must be held for as long as it runs.

        A logits processor or a streamer can move the weights between two passes, so every pass looks again.
        """
        tensors = all_stored_tensors(self._parameters)
        storages = [tensor.untyped_storage() for tensor in tensors]
        addresses, sizes = [tensor.data_ptr() for tensor in tensors], [storage.nbytes() for storage in storages]
        binding = self._binding
        if binding is not None and binding.addresses == addresses and binding.sizes == sizes:
            return binding, storages
        decoder, layers, n_heads, forms = self._decoder, [], [], []
        like = decoder.final_norm.weight
        cache_dtype = self.cache_dtype or like.dtype
        for layer, rule in zip(decoder.layers, self._rules, strict=True):
            matrices = {name: _matrix(projection) for name, projection in layer.projections.items()}
            parts: dict[str, Any] = {name: matrix.operand() for name, matrix in matrices.items()}
            parts |= {name: _norm(module) for name, module in layer.norms.items()}
            layers.append({**parts, "scale": rule.scale, "window": rule.window, "residual_scale": layer.residual_scale})
            n_heads.append(matrices["query"].rows // decoder.head_dim)
            n_kv_heads = matrices["key"].rows // decoder.head_dim
            forms.append(KeyValueForm(n_kv_heads, decoder.head_dim, decoder.head_dim, cache_dtype, like.device))
        handle = self._backend.module.make_stack(
            layers=layers,
            final_norm=_norm(decoder.final_norm),
            hidden_size=len(like),
            cache_format=FORMATS[cache_dtype],
            head_dim=decoder.head_dim,
        )
        binding = self._binding = _Binding(handle, addresses, sizes, n_heads, forms)
        return binding, storages

    def run(self, batch: Pass) -> PassResult:
        decoder, options, n_tokens = self._decoder, batch.options, len(batch.tokens)
        inputs = torch.tensor([batch.tokens, batch.positions], device="cpu")
        hidden = with_slots(decoder.embedding(inputs[0]), batch)
        if decoder.embedding_scale != 1:
            hidden *= decoder.embedding_scale
        cos, sin = decoder.rotary(hidden, inputs[1:])

        binding, _held = self._bind()
        layers, last = range(options.depth or len(decoder.layers)), len(decoder.layers) - 1
        # In the last layer that runs, the tokens before the first wanted one compute only their keys and values.
        n_without_output = n_tokens if options.depth else batch.wanted[0]
        outputs = hidden[n_without_output:]
        states = {layer: torch.empty_like(outputs) for layer in options.tapped if layer != last}
        queries = {
            layer: hidden.new_empty(n_tokens, binding.n_heads[layer], decoder.head_dim) for layer in options.observed
        }
        self._backend.module.run_stack(
            stack=binding.handle,
            hidden=operand(hidden),
            cos=operand(cos[0].contiguous()),
            sin=operand(sin[0].contiguous()),
            segments=Layout(batch.segments).as_tuples,
            caches=[
                [state.buffers(layer, binding.forms[layer]).operands for state in batch.states] for layer in layers
            ],
            states=[optional_operand(states.get(layer)) for layer in layers],
            queries=[optional_operand(queries.get(layer)) for layer in layers],
            n_without_output=n_without_output,
            normalise=not options.depth,
            n_threads=torch.get_num_threads(),
        )
        observed = {layer: (rotated.transpose(0, 1), self._rules[layer]) for layer, rotated in queries.items()}
        if options.depth:
            return PassResult(None, {}, observed)

        states[last] = outputs
        if len(batch.wanted) < len(outputs):
            kept = torch.tensor(batch.wanted, device="cpu") - n_without_output
            states = {layer: computed[kept] for layer, computed in states.items()}
        logits = self._logits(states[last]) if options.logits else None
        return PassResult(logits, {layer: states[layer] for layer in options.tapped}, observed)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = self._backend.multiply(hidden, _matrix(self._decoder.output))
        return logits if self._decoder.logit_divisor == 1 else logits / self._decoder.logit_divisor


def _matrix(projection: Projection) -> Matrix:
    if (matrix := Matrix.of(projection.module)) is None:
        raise ValueError(f"the native kernels cannot read the weights of {projection.module}")
    return matrix if projection.count == 1 else matrix.part(projection.index, projection.count)


def _norm(module: Any) -> tuple[Any, float]:
    return operand(module.weight), module.variance_epsilon


@torch.no_grad()
def _agrees_with_model(model: Any, backend: NativeBackend) -> bool:
    """Compare the stack with the model's own code on three tokens. The layers share their code, so one is enough."""
    config = shallow_copy(model.config, num_hidden_layers=1)
    base = model.base_model
    base = shallow_copy(base, config=config, _modules={**base._modules, "layers": base.layers[:1]})
    short = shallow_copy(model, config=config, _modules={**model._modules, model.base_model_prefix: base})
    decoder = describe_decoder(short)
    assert decoder is not None
    tokens = [decoder.embedding.num_embeddings * n // 7 for n in (1, 2, 3)]
    results = []
    for runner in (
        ModelForward(short, backend),
        NativeStack(decoder, attention_windows(short), backend, narrow_cache_dtype(model)),
    ):
        batch, state = Pass(), SequenceState(capacity=len(tokens))
        batch.add_chain(state, tokens, n_wanted=len(tokens))
        results.append([runner.run(batch).logits, *state.layers[0].tensors])
    # Where activations are rounded to int8, the smallest difference can become a whole step.
    tolerance = max(4 * torch.finfo(model.dtype).eps, 0.05 if has_block_layers(model) else 1e-4)
    return all(is_close(ours, expected, tolerance) for expected, ours in zip(*results, strict=True))


def is_close(actual: Any, expected: Any, tolerance: float) -> bool:
    """Whether two tensors differ by no more than this share of the length of the second."""
    return bool(torch.dist(actual.float(), expected.float()) <= tolerance * expected.float().norm())
