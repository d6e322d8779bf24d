"""Running a pass of a model as one native call, between its embedding and its output layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...compat.quantisers import all_stored_tensors
from ...errors import Unsupported
from ...kernels.cpu.backend import NativeBackend
from ...kernels.cpu.threads import n_threads
from ...kernels.layout import Layout
from ...kernels.matrix import Matrix, has_block_layers
from ...kernels.operands import FORMATS, operand, optional_operand
from ...kernels.reference import AttentionRule, is_close
from ...models.decoder import Decoder, describe_decoder
from ...models.families import narrow_cache_dtype
from ...models.layers import CONVOLUTION, Layer
from ...models.sublayers import Kind, Norm, NormStyle, Projection, Sublayer, Values, Weight
from ..cache.recurrent import RecurrentForm
from ..cache.state import KeyValueForm, SequenceState
from ..passes import BEFORE_FINAL_NORM, Pass, PassOptions, PassResult
from .forward import ModelForward, with_spec_tokens
from .view import shallow_copy

_CPU = torch.device("cpu")
_LONG_PASS = 256  # tokens


class UnreadableWeights(ValueError):
    """The kernels cannot read a layer's weights in the form that they have now."""


class _Binding(NamedTuple):
    """The native stack for the weights as they lay at one moment. It does not keep them alive."""

    handle: Any
    addresses: list[int]
    sizes: list[int]


class _Forms(NamedTuple):
    """The shapes of what one layer remembers."""

    key_values: KeyValueForm | None = None
    convolution: RecurrentForm | None = None
    recurrence: RecurrentForm | None = None


class NativeRunner:
    def __init__(
        self, decoder: Decoder, layers: list[Layer], backend: NativeBackend, cache_dtype: torch.dtype | None = None
    ) -> None:
        # The only hooks that a native stack tolerates are idle, or would make the hidden states require gradients.
        decoder = replace(decoder, embedding=shallow_copy(decoder.embedding, _forward_hooks={}))
        self.decoder, self._layers, self.backend = decoder, layers, backend
        self._dtype = decoder.final_norm.module.weight.dtype
        self._cache_dtype = cache_dtype or self._dtype
        self._forms = [self._forms_of(sublayers[0]) for sublayers in decoder.layers]
        parts = [part for layer in decoder.layers for sublayer in layer for part in sublayer.values()]
        owners = [part.module for part in (decoder.final_norm, *parts) if hasattr(part, "module")]
        modules = dict.fromkeys(module for owner in owners for module in owner.modules())
        self._tensors = [held.values() for one in modules for held in (one._parameters, one._buffers) if held]
        self._binding: _Binding | None = None

    @classmethod
    def of(
        cls, model: PreTrainedModel, layers: list[Layer], backend: NativeBackend, forward: ModelForward
    ) -> NativeRunner | None:
        """The stack of a model that nothing watches, or None unless it computes what the model's own code does."""
        if (decoder := describe_decoder(model)) is None:
            return None
        # Where activations are rounded to int8, the smallest difference can become a whole step.
        tolerance = max(4 * torch.finfo(model.get_decoder().dtype).eps, 0.05 if has_block_layers(model) else 1e-4)
        try:
            stack = cls(decoder, layers, backend, narrow_cache_dtype(model))
            stack._bind()
            return stack if stack._agrees_with(forward, tolerance) else None
        except (Unsupported, ValueError, IndexError, RuntimeError):  # some weight, shape or dtype does not fit
            return None

    def _forms_of(self, mixer: Sublayer) -> _Forms:
        if mixer["kind"] == Kind.ATTENTION:
            return _Forms(
                KeyValueForm(mixer["n_kv_heads"], mixer["head_dim"], mixer["head_dim"], self._cache_dtype, _CPU)
            )
        if "convolution" not in mixer:
            return _Forms()
        convolution = RecurrentForm.of_convolution(mixer["convolution"].module.weight, self._dtype, _CPU)
        if mixer["kind"] == Kind.GATED_CONVOLUTION:
            return _Forms(None, convolution)
        sizes = {name: mixer[name] for name in ("n_heads", "n_key_heads", "key_dim", "value_dim")}
        return _Forms(None, convolution, RecurrentForm.of_recurrence(**sizes, device=_CPU))

    def _bind(self) -> tuple[_Binding, list[torch.UntypedStorage]]:
        """The stack for the weights where they lie now, and their storage, which must be held for as long as it runs.

        A logits processor or a streamer can move the weights between two passes, so every pass looks again.
        """
        tensors = all_stored_tensors(self._tensors)
        storages = [tensor.untyped_storage() for tensor in tensors]
        addresses, sizes = [tensor.data_ptr() for tensor in tensors], [storage.nbytes() for storage in storages]
        binding = self._binding
        if binding is not None and binding.addresses == addresses and binding.sizes == sizes:
            return binding, storages
        layers = [
            [
                {name: self._as_argument(part) for name, part in sublayer.items()}
                | {"window": layer.window, "is_chunked": layer.is_chunked}
                for sublayer in sublayers
            ]
            for layer, sublayers in zip(self._layers, self.decoder.layers, strict=True)
        ]
        handle = self.backend.module.make_stack(
            layers=layers,
            final_norm=self._as_argument(self.decoder.final_norm),
            hidden_size=len(self.decoder.final_norm.module.weight),
            format=FORMATS[self._dtype],
            cache_format=FORMATS[self._cache_dtype],
        )
        self._binding = _Binding(handle, addresses, sizes)
        return self._bind()  # another thread may have moved a weight since its storage was taken

    def _as_argument(self, part: Any) -> Any:
        """A part or a setting of a sublayer, as the kernels take it."""
        if isinstance(part, Norm):
            weight = None if part.style == NormStyle.UNWEIGHTED else operand(getattr(part.module, part.name))
            return part.style, weight, part.epsilon
        if isinstance(part, Values):
            values = getattr(part.module, part.name)
            return optional_operand(values.view(-1) if values is not None and values.ndim == 2 else values)
        return self._matrix(part).operand() if isinstance(part, Projection | Weight) else part

    def _matrix(self, part: Projection | Weight) -> Matrix:
        return matrix_of(part)

    def run(self, batch: Pass) -> PassResult:
        return self._run_layers(batch, range(batch.options.depth or len(self._layers)))

    def _run_layers(self, batch: Pass, layers: range, hidden: Tensor | None = None) -> PassResult:
        """Unless the layers start with the first, `hidden` is their input, which is overwritten."""
        options, n_tokens, last = batch.options, len(batch.tokens), len(self._layers) - 1
        embeddings, arguments = self._embed(batch, layers)
        hidden = embeddings if hidden is None else hidden
        # In the last layer that runs, the tokens before the first wanted one only leave their traces.
        n_without_output = n_tokens if options.depth else 0 if options.taps_all else batch.wanted[0]
        outputs = hidden[n_without_output:]
        states = {layer: torch.empty_like(outputs) for layer in options.tapped if layer != last}
        is_split = n_tokens > _LONG_PASS  # into a native call for each layer, since Ctrl-C cannot interrupt one
        observed = {}
        for index, given in zip(layers, arguments, strict=True):
            given |= self._memories(batch, index)
            # A native call that does not end the model leaves its states in `hidden`.
            tap = BEFORE_FINAL_NORM if index == last else None if is_split else index
            given["states"] = None if tap is None else optional_operand(states.get(tap))
            if index in options.observed:
                mixer = self.decoder.layers[index][0]
                queries = hidden.new_empty(n_tokens, mixer["output"].module.in_features).unflatten(
                    1, (-1, mixer["head_dim"])
                )
                sinks = mixer["sink_logits"] and mixer["sink_logits"].module.sinks
                rule = AttentionRule(mixer["scale"], self._layers[index].window, mixer["softcap"], sinks)
                given["queries"], observed[index] = operand(queries), (queries.transpose(0, 1), rule)
        binding, _held = self._bind()
        is_whole = layers[-1] == last and not options.depth
        n_together = 1 if is_split else len(layers)
        for first in range(0, len(layers), n_together):
            is_last = first + n_together == len(layers)
            self.backend.module.run_stack(
                stack=binding.handle,
                hidden=operand(hidden),
                segments=Layout(batch.segments).as_tuples,
                first_layer=layers.start + first,
                layers=arguments[first : first + n_together],
                n_without_output=n_without_output if is_last else 0,
                normalise=is_whole and is_last,
                n_threads=n_threads(),
            )
            if is_split and layers[first] in states:
                states[layers[first]].copy_(outputs)
        if options.depth:
            return PassResult(None, {}, observed)

        states[last] = outputs
        of_all = {layer: states[layer] for layer in options.tapped if options.taps_all}
        if len(batch.wanted) < len(outputs):
            kept = torch.tensor(batch.wanted, device="cpu") - n_without_output
            states = {layer: computed[kept] for layer, computed in states.items()}
        logits = self._logits(states[last]) if options.logits and is_whole else None
        return PassResult(logits, {layer: states[layer] for layer in options.tapped}, observed, of_all)

    def _embed(self, batch: Pass, layers: Sequence[int]) -> tuple[Tensor, list[dict[str, Any]]]:
        """The embeddings, and for each layer what else follows from the tokens and their positions."""
        decoder, tokens = self.decoder, batch.tokens
        if decoder.replaced_tokens:
            tokens = [decoder.replaced_tokens.get(token, token) for token in tokens]
        inputs = torch.tensor([tokens, batch.positions], device="cpu")
        hidden = with_spec_tokens(decoder.embedding(inputs[0]), batch)
        if decoder.embedding_scale != 1:
            hidden *= decoder.embedding_scale
        shared, rotations = {}, dict[Any, Any]()
        if decoder.query_scaling is not None:
            beta, length = decoder.query_scaling
            shared["query_scales"] = operand((1 + beta * (1 + (inputs[1] / length).floor()).log()).to(hidden.dtype))
        if decoder.rotary is not None:
            for kind in {decoder.rotary_arguments[index] for index in layers if self._layers[index].source is not None}:
                if kind is not None:
                    tables = batch.rotations(decoder.rotary, hidden, inputs[1:], *kind)
                    rotations[kind] = [operand(torch.cat([x[0]] * decoder.rotary_repeats, -1)) for x in tables]
        arguments = [{**shared, "rotation": rotations.get(decoder.rotary_arguments[index])} for index in layers]
        if getattr(decoder.text_model, "hidden_size_per_layer_input", 0):
            layer_inputs = self._layer_inputs(inputs[0], hidden)
            for index, given in zip(layers, arguments, strict=True):
                given["layer_input"] = operand(layer_inputs[index])
        return hidden, arguments

    def _layer_inputs(self, tokens: Tensor, embeddings: Tensor) -> Tensor:
        """Gemma 4's embeddings for each layer, [layers, tokens, size]."""
        base, name = self.decoder.text_model, "per_layer_model_projection"
        matrix = matrix_of(Projection(getattr(base, name)))
        base = shallow_copy(base, **{name: lambda x: self.backend.multiply(x, matrix)})
        return (
            base.project_per_layer_inputs(embeddings, base.get_per_layer_inputs(tokens, None))
            .transpose(0, 1)
            .contiguous()
        )

    def _memories(self, batch: Pass, index: int) -> dict[str, Any]:
        layer, forms, given = self._layers[index], self._forms[index], dict[str, Any]()
        if layer.source is not None and forms.key_values:
            given["caches"] = [state.buffers(layer.source, forms.key_values).operands for state in batch.states]
        for name, function, form in (
            ("convolutions", CONVOLUTION, forms.convolution),
            ("recurrences", layer.recurrence, forms.recurrence),
        ):
            if function and form:
                given[name] = [memory.operands() for memory in batch.memories((index, function), form)]
        return given

    def _output(self, hidden: Tensor) -> Tensor:
        return self.backend.multiply(hidden, self._matrix(Projection(self.decoder.output)))

    def _logits(self, hidden: Tensor) -> Tensor:
        decoder = self.decoder
        logits = self._output(hidden)
        if decoder.logit_divisor != 1:
            logits /= decoder.logit_divisor
        if decoder.logit_softcap is not None:
            logits.div_(decoder.logit_softcap).tanh_().mul_(decoder.logit_softcap)
        return logits

    @torch.no_grad()
    def _agrees_with(self, forward: ModelForward, tolerance: float) -> bool:
        """Compare each layer with the model's own code on three tokens.

        Each gets the input that it had there, so that rounding does not add up. One token may differ, because its
        router can meet a tie.
        """
        layers, state = range(len(self._layers)), SequenceState(capacity=3)
        tokens = [self.decoder.output.out_features * n // 7 for n in (1, 2, 3)]
        batch = Pass(PassOptions(tapped=layers))
        batch.add_chain(state, tokens, n_wanted=len(tokens))
        expected = forward.run(batch)
        traces = {index: [held.trace(token) for token in range(3)] for index, held in state.layers.items()}
        pairs: list[tuple[Any, Any]] = []
        for index in layers:
            batch.options = PassOptions(tapped=[index])
            hidden = expected.hidden_states[index - 1].clone() if index else None
            result = self._run_layers(batch, range(index, index + 1), hidden)
            pairs.append((result.hidden_states[index], expected.hidden_states[index]))
        pairs.append((result.logits, expected.logits))
        pairs += [([held.trace(token) for token in range(3)], traces[index]) for index, held in state.layers.items()]
        return all(sum(is_close(*rows, tolerance) for rows in zip(*pair, strict=True)) >= 2 for pair in pairs)


def matrix_of(part: Projection | Weight) -> Matrix:
    """A part's weights where the model keeps them. A stack of matrices is taken as one."""
    holder = part.module if isinstance(part, Projection) else getattr(part.module, part.name)
    if isinstance(holder, nn.Module):
        matrix = Matrix.of(holder)
    else:
        bias = getattr(part.module, part.bias_name) if isinstance(part, Weight) and part.bias_name else None
        matrix = Matrix.dense(holder.flatten(0, -2), bias) if holder.is_contiguous() else None
    if matrix is None:
        raise UnreadableWeights(f"the native kernels cannot read the weights of {part.module}")
    return matrix.part(part.rows) if isinstance(part, Projection) and part.rows is not None else matrix
