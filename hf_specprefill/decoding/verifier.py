"""One pass of the target over chunks of prompts and trees of drafts, and each request's share of its result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..engine.engine import Engine
from ..engine.passes import Pass, PassOptions
from ..kernels.reference import Top, TorchBackend, as_top, top_on_device
from ..tree import SPEC_TOKEN, DraftTree
from .request import CheckedTree, Request
from .sampler import UNCHOSEN, nodes_of
from .tensor_parallel import TensorParallel


def verify(
    engine: Engine, chunks: Mapping[Request, int], trees: Mapping[Request, DraftTree], ranks: TensorParallel | None
) -> None:
    """Run one pass. This is where the host waits for the device."""
    if ranks and trees:
        ranks.share([*trees.values()])
    # Chunks come first, because the last layer can skip only the tokens before the first one that is wanted.
    batch = Pass()
    added = {request: request.prefill.add_chunk(batch, count) for request, count in chunks.items()}
    shares = [batch.add_tree(request.state, tree, request.position) for request, tree in trees.items()]
    options = [request.prefill.options for request in (*chunks, *trees)]
    batch.options = PassOptions(
        tapped=frozenset[int]().union(*(one.tapped for one in options)),
        logits=bool(trees) or any(chunk.needs_logits for chunk in added.values()) or engine.is_watched,
        spec_token_embedding=options[0].spec_token_embedding,
        taps_all=any(request.prefill.readers for request in chunks),
    )
    result = engine.run(batch)
    for request, chunk in added.items():
        request.read = chunk, result
    if not trees:
        return
    assert result.logits is not None
    k = max((request.builder and request.builder.top_k) or 1 for request in trees)
    (tokens, probabilities), choices = _read(engine.backend, trees, [one.start for one in shares], result.logits, k)
    for stats in {id(request.stats): request.stats for request in trees}.values():
        stats.target_passes += 1
        stats.captured_passes += result.is_replayed
        stats.shared_passes += any(request.stats is not stats for request in (*chunks, *trees))
    for (request, tree), share in zip(trees.items(), shares, strict=True):
        request.stats.slots += tree.tokens.count(SPEC_TOKEN)
        # Attention hides a node by giving it a weight of 0, which does not hide an infinite value. A draft that
        # overflows can thus spoil the logits of the others, and the request is then checked again without drafts.
        has_others = len(tree) > 1 or (result.is_replayed and len(trees) > 1)  # a captured pass has padding
        if has_others and not all(likeliest[0] for likeliest in probabilities[share]):
            tree.truncate(1)
            verify(engine, {}, {request: tree}, ranks)
        else:
            own, top = result.select(share), (tokens[share], probabilities[share])
            chosen = choices[share] if request.sampler.chooses_nodes else None
            request.receive(CheckedTree(tree, result.logits[share], own.hidden_states, top, chosen))


def check_prompts(backend: TorchBackend, requests: Sequence[Request]) -> None:
    """Give each request the last token of its prompt, which has been read, as the root of a checked tree."""
    logits = [one.prefill.result.logits for one in requests if one.prefill.result.logits is not None]
    roots = {request: DraftTree([request.prefill.tokens[-1]]) for request in requests}
    first = torch.stack([rows[0] for rows in logits])
    (tokens, probabilities), choices = _read(backend, roots, range(len(roots)), first, 1)
    for index, (request, tree) in enumerate(roots.items()):
        if request.prefill.has_spec_token:
            tree.add(0, SPEC_TOKEN)
            request.stats.slots += 1
        top, chosen = ([tokens[index]], [probabilities[index]]), choices[index : index + 1] or None
        request.receive(CheckedTree(tree, logits[index], request.prefill.result.hidden_states, top, chosen))


def _read(
    backend: TorchBackend, trees: Mapping[Request, DraftTree], firsts: Sequence[int], logits: Tensor, k: int
) -> tuple[Top, list[int]]:
    """All that the host needs of a pass, in one read: each node's likeliest tokens, and perhaps its chosen one."""
    nodes = defaultdict(list)
    for (request, tree), first in zip(trees.items(), firsts, strict=True):
        if request.sampler.chooses_nodes:
            nodes[request.sampler].extend(nodes_of(tree, first, request.row, request.new))
    if not nodes:
        return backend.top(logits, k), []
    choices = torch.full((len(logits),), UNCHOSEN, dtype=torch.int64, device=logits.device)
    for sampler, own in nodes.items():
        sampler.choose_nodes(own, logits, choices)
    rows = torch.cat([top_on_device(logits, k), choices[:, None].float()], 1).tolist()
    return as_top(rows, k), [int(row[-1]) for row in rows]
