"""Checking a model type that is not listed against its own stock generation, before it is accelerated.

Two prompts of different lengths are read together, a branching tree is checked after each, a path that is scattered
over the tree is committed, and one more token follows. Stock generation is made to take each path as a row of its own.
"""

from __future__ import annotations

import copy
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig, PreTrainedConfig, PreTrainedModel

from ..compat.versions import CACHE, CAN_PATCH_RECURRENCES
from ..errors import Unsupported
from ..kernels.linears import native_linears
from ..kernels.matrix import has_block_layers
from ..kernels.reference import TorchBackend, is_close
from ..models.families import RECENT_MODEL_TYPES, max_positions
from ..models.layers import called_functions, decoder_layers, describe_layers, text_config
from ..models.settings import WINDOW_SETTINGS, check_settings, rotary_thresholds
from ..tree import DraftTree
from .cache.state import SequenceState
from .cache.transformers_cache import cached_length, export_cache
from .passes import Pass
from .runners.forward import ModelForward
from .runners.view import forward_attributes, rebind_forward

_WINDOW = 4
_LENGTHS = (9, 6)
_PARENTS = [-1, 0, 0, 1, 2]
_PATHS = ([0, 1, 3], [0, 2, 4])
_STEPS = len(_PATHS[0]) + 2  # logits along a path: after the prompt, at each node, and after one more token
_TRIES = 3


class _Differs(Unsupported):
    """Our logits or our cache are not stock's."""


def _dtype(model: PreTrainedModel) -> torch.dtype:
    """That of the text model, which an encoder need not share."""
    return next(weight.dtype for weight in model.get_decoder().parameters() if weight.is_floating_point())


def tolerance_against_stock(model: PreTrainedModel, *, is_coarse: bool = False) -> float:
    """By what share of their length our logits may differ from stock's through rounding alone."""
    is_coarse = is_coarse or _dtype(model) != torch.float32 or has_block_layers(model)
    return 0.08 if is_coarse else 2e-4 if model.device.type == "cpu" else 1e-2  # a GPU may multiply fp32 in 19 bits


def centred(logits: Tensor) -> Tensor:
    """An offset that all logits share changes no choice, and would hide a difference."""
    logits = logits.float().cpu().nan_to_num(neginf=0).clamp(min=-1e4)
    return logits - logits.mean(-1, keepdim=True)


@torch.no_grad()
def probe(model: PreTrainedModel, backend: TorchBackend) -> None:
    """Raise `Unsupported` unless packed trees give what stock generation gives. The model is left as it was."""
    check_settings(model.config)
    try:
        if any("get_seq_length" in called_functions(one) for layer in decoder_layers(model) for one in layer.modules()):
            raise Unsupported(f"the layers of the model type {model.config.model_type!r} go by the length of the cache")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _try(
                _Probe(_with_short_windows(model, {}), backend),
                _starts(model),
                1 if _dtype(model) == torch.float32 else _TRIES,
            )
    except Unsupported as reason:
        if model.config.model_type in RECENT_MODEL_TYPES and not CAN_PATCH_RECURRENCES:
            raise Unsupported(f"{reason}; this type needs transformers 5.27 or later") from None
        raise
    except Exception as error:  # the model's code may fail in any way on what it was not written for
        first_line = str(error).partition("\n")[0][:100]
        raise Unsupported(
            f"a trial of the model type {model.config.model_type!r} failed ({type(error).__name__}: {first_line})"
        ) from None


def _try(checker: _Probe, starts: list[int], n_tries: int) -> None:
    """In 16 bits, rounding can send a token to another expert. That depends on the tokens, as a fault does not."""
    for seed in range(n_tries):
        try:
            return checker.check(seed, starts)
        except _Differs:
            if seed + 1 == n_tries:
                raise


def _starts(model: PreTrainedModel) -> list[int]:
    """The first position of each trial: 0, and those that take the longer prompt's tree across or past a threshold."""
    starts = [0]
    for threshold, may_straddle in rotary_thresholds(model.config).items():
        if not may_straddle or _LENGTHS[0] + 1 < threshold < (max_positions(model) or 0):
            starts.append(threshold - _LENGTHS[0] - 1 if may_straddle else threshold)
    return starts


def _with_short_windows(module: Any, configs: dict[int, Any]) -> Any:
    """A copy of a module tree around the same weights, in eval mode and without hooks, whose windows are short."""
    if module is None:
        return None
    clone = object.__new__(type(module))
    state = vars(clone)
    state.update(forward_attributes(module), training=False, _buffers=dict(module._buffers))
    state.update(_forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict(), _compiled_call_impl=None)
    state["_modules"] = {name: _with_short_windows(child, configs) for name, child in module._modules.items()}
    if "forward" in state:
        rebind_forward(clone)
    settings = [state]
    if isinstance(config := state.get("config"), PreTrainedConfig):
        state["config"] = copy.deepcopy(config, configs)
        settings.append(vars(state["config"]))
    for held in settings:
        held.update({name: _WINDOW for name in WINDOW_SETTINGS if type(held.get(name)) is int and held[name] > _WINDOW})
    return clone


class _Probe:
    def __init__(self, model: PreTrainedModel, backend: TorchBackend) -> None:
        model.generation_config = GenerationConfig()
        self._model, self._backend, self._layers = model, backend, describe_layers(model)
        self._forward = ModelForward(model, self._layers, backend)
        self._name = model.config.model_type

    def check(self, seed: int, starts: list[int]) -> None:
        size = min(text_config(self._model.config).vocab_size, 4096)  # special tokens lie at either end of a vocabulary
        drawn = torch.randint(
            size // 8, size * 7 // 8, (4, 32), generator=torch.Generator().manual_seed(seed), device="cpu"
        )
        self._texts: list[list[int]] = drawn.tolist()
        self._check_leakage()
        for start in starts:
            self._check_against_stock(start)

    def _prompt(self, text: list[int], row: int) -> list[int]:
        return text[-_LENGTHS[row] :]

    def _ours(self, texts: Sequence[list[int]], start: int) -> tuple[Tensor, list[SequenceState]]:
        """The logits [rows, paths, steps, vocabulary]. A text holds the tree, the token after it, and the prompt."""
        states, passes = [SequenceState() for _ in texts], [Pass(), Pass(), Pass()]
        for row, (text, state) in enumerate(zip(texts, states, strict=True)):
            passes[0].add_chain(state, self._prompt(text, row), range(start, start + _LENGTHS[row]))
        first = self._run(passes[0], [range(length) for length in _LENGTHS])
        for text, state in zip(texts, states, strict=True):
            passes[1].add_tree(state, DraftTree(text[: len(_PARENTS)], list(_PARENTS)), start + state.length)
        nodes = self._run(passes[1], [_PATHS[-1]] * len(states))
        for text, state in zip(texts, states, strict=True):
            passes[2].add_chain(state, [text[len(_PARENTS)]], [start + state.length])
        last = self._run(passes[2], [[0]] * len(states))
        return torch.stack([torch.cat([first, nodes[:, path], last], 1) for path in _PATHS], 1), states

    def _run(self, batch: Pass, paths: Sequence[Sequence[int]]) -> Tensor:
        logits = batch.run(self._forward.run, self._backend).logits
        for state, path in zip(batch.states, paths, strict=True):
            state.commit(path)
        assert logits is not None
        return centred(logits).unflatten(0, (len(paths), -1))

    def _check_leakage(self) -> None:
        """Change the first row, and the branch that the second does not take. Its path must come out as before."""
        (first, second, other, another) = self._texts
        changed = [another[node] if node in _PATHS[0][1:] else token for node, token in enumerate(second)]
        before, after = (self._ours(texts, 0)[0][1, -1] for texts in ([first, second], [other, changed]))
        # The passes have the same shapes, so only torch's experts round differently, by how many tokens each gets.
        tolerance = max(torch.finfo(_dtype(self._model)).eps / 2, 1e-5)
        if not all(is_close(*pair, tolerance) for pair in zip(after, before, strict=True)):
            raise Unsupported(f"in the model type {self._name!r}, tokens meet outside the layers that we know")

    def _check_against_stock(self, start: int) -> None:
        texts, width = self._texts[:2], max(_LENGTHS)
        ours, states = self._ours(texts, start)
        mask = torch.tensor([[0] * (width - length) + [1] * length for length in _LENGTHS], device="cpu")
        stock = self._stock(texts, mask, start)
        theirs = centred(torch.stack(stock.logits, 1)).unflatten(0, (len(texts), -1))
        ours[:, :-1, -1] = theirs[:, :-1, -1]  # only the last path was committed and continued
        tolerance = tolerance_against_stock(self._model)
        agree = [is_close(*pair, tolerance) for pair in zip(ours.flatten(0, 2), theirs.flatten(0, 2), strict=True)]
        if agree.count(False) > (0 if _dtype(self._model) == torch.float32 else 2):
            raise _Differs(f"the model type {self._name!r} does not give stock's logits on packed trees")

        cache, exported = getattr(stock, CACHE), DynamicCache(config=self._model.config)
        cached_length(cache, self._layers)
        mask = torch.cat([mask, mask.new_ones(len(mask), _STEPS - 1)], 1)
        export_cache(states, mask.bool(), 0, exported, self._layers, None)
        for expected, actual in zip(_newest_entries(cache), _newest_entries(exported), strict=True):
            expected = expected[len(_PATHS) - 1 :: len(_PATHS)]
            if expected.shape != actual.shape or not is_close(actual, expected, 4 * tolerance):
                raise _Differs(f"the model type {self._name!r} caches something else than it attends to")

    def _stock(self, texts: Sequence[list[int]], mask: Tensor, start: int) -> Any:
        rows = [(row, text, path) for row, text in enumerate(texts) for path in _PATHS]
        prompts = [(text[:1] * mask.shape[1] + self._prompt(text, row))[-mask.shape[1] :] for row, text, _ in rows]
        forced = torch.tensor(
            [[text[node] for node in (*path, len(_PARENTS), 0)] for _, text, path in rows], device="cpu"
        )

        def force(input_ids: Tensor, scores: Tensor) -> Tensor:
            column = forced[:, input_ids.shape[1] - mask.shape[1]].to(scores.device)
            return nn.functional.one_hot(column, scores.shape[1]).to(scores)

        device = "cpu" if self._model.device.type == "meta" else self._model.device
        mask = mask.repeat_interleave(len(_PATHS), 0).to(device)
        positions = {"position_ids": start + (mask.cumsum(1) - 1).clamp(min=0)} if start else {}
        config = GenerationConfig(
            max_new_tokens=_STEPS, use_cache=True, output_logits=True, return_dict_in_generate=True
        )
        with native_linears(self._model, self._backend):
            return type(self._model).generate(
                self._model, torch.tensor(prompts, device=device), config, [force], attention_mask=mask, **positions
            )


def _newest_entries(cache: Any) -> list[Tensor]:
    """What a transformers cache holds of the last two tokens, and its recurrent states."""
    entries = []
    for layer in cache.layers:
        entries += [held[:, :, -2:] for name in ("keys", "values") if (held := getattr(layer, name, None)) is not None]
        for name in ("conv_states", "recurrent_states"):
            entries += [held for held in getattr(layer, name, {}).values() if held is not None]
    return entries
