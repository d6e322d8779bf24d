"""How a head reads tokens and scores them: through the target's tables, or through its own."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from ...configs import HeadConfig
from ..weights import Weights
from .followers import MATCH_LENGTHS

_DIRECTIONS = 32
_WHITENING = 0.35  # 0.5 would level the strongest directions fully


class Standardiser(nn.Module):
    """Centres and scales vectors [..., layers, size], and shrinks their strongest directions. Fitted, not trained.

    A few directions hold most of the variance of a language model's vectors, and would slow the learning of the rest.
    """

    mean: Tensor
    scale: Tensor
    basis: Tensor

    def __init__(self, size: int, n_layers: int = 1) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(n_layers, size))
        self.register_buffer("scale", torch.ones(n_layers, size))
        self.register_buffer("basis", torch.zeros(n_layers, min(_DIRECTIONS, size // 4), size))

    def forward(self, vectors: Tensor) -> Tensor:
        x = ((vectors - self.mean) * self.scale).transpose(0, 1)
        return torch.baddbmm(x, x @ self.basis.mT, self.basis, alpha=-1).transpose(0, 1)

    @torch.no_grad()
    def fit(self, sample: Tensor) -> None:
        self.mean[:] = sample.mean(0)
        spread = sample.std(0, correction=0)
        self.scale[:] = 1 / (spread + 0.01 * spread.mean() + 1e-8)
        rank = min(self.basis.shape[1], len(sample))
        scaled = ((sample - self.mean) * self.scale).transpose(0, 1)
        # Apple's GPUs lack the QR decomposition, or are many times slower at it than the CPU.
        _, strengths, directions = (part.to(sample.device) for part in torch.svd_lowrank(scaled.cpu(), rank, 4))
        kept = ((strengths[:, -1:] + 1) / (strengths + 1)) ** (2 * _WHITENING)
        self.basis[:, :rank] = directions.mT * (1 - kept).sqrt()[..., None]
        self.scale /= self(sample).square().mean((0, 2)).sqrt()[:, None].clamp(min=0.05)


class Output(nn.Linear):
    """A head's own output layer over the whole vocabulary. A latent is scored as it is."""

    def __init__(self, width: int, config: HeadConfig) -> None:
        super().__init__(width, config.vocab_size, bias=False)

    def query(self, latent: Tensor, states: Tensor, embedded: Tensor) -> Tensor:
        return latent

    def rows(self, tokens: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
        return self.weight[tokens], self.weight.new_zeros(len(tokens))

    def finish(
        self, products: Tensor, query: Tensor, bias: Tensor, seen: Tensor | None, followers: Tensor | None
    ) -> Tensor:
        return products + bias


class BorrowedOutput(nn.Module):
    """Scores tokens against the rows of the target's output layer.

    The query is a projection of the latent, plus the target's states and the last token's embedding in shares that
    the latent sets: those already point towards tokens to come, which a narrow head would take long to learn.
    """

    common: Tensor

    def __init__(self, width: int, config: HeadConfig, n_layers: int) -> None:
        super().__init__()
        hidden = config.target_hidden_size
        self.n_bonuses = 1 + len(MATCH_LENGTHS) * config.has_followers
        self._output_dims = [hidden, n_layers, 1, self.n_bonuses]
        self.up, self.down = nn.Linear(width, 2 * width, bias=False), nn.Linear(width, width, bias=False)
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.out = nn.Linear(width, sum(self._output_dims))
        with torch.no_grad():
            self.out.weight[hidden:] = self.out.bias[:] = 0
        self.state_shares = nn.Parameter(torch.zeros(n_layers, hidden))
        self.token_bias = nn.Parameter(torch.zeros(config.vocab_size))
        # For tokens that have occurred: how much of their rarity is forgiven, and how the bonus falls as they get many.
        self.forgiven, self.crowding = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.tensor(0.5))
        self.standardise = Standardiser(hidden)
        self.register_buffer("common", torch.arange(min(config.draft_vocab_size, config.vocab_size), dtype=torch.int32))

    def query(self, latent: Tensor, states: Tensor, embedded: Tensor) -> Tensor:
        """A vector to multiply with `rows`, then the bonus of tokens that have occurred, and that of each follower."""
        gate, value = self.up(rms_norm(latent, latent.shape[-1:], eps=1e-6)).chunk(2, -1)
        latent = self.norm(latent + self.down(silu(gate) * value))
        vector, state_share, token_share, bonus = self.out(latent).split(self._output_dims, -1)
        mixed = (torch.add(state_share[..., None], self.state_shares, alpha=4) * states).sum(1)
        return torch.cat([torch.addcmul(mixed, token_share, embedded).add(vector, alpha=2), bonus], -1)

    def rows(self, tokens: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
        """The vectors [tokens, hidden size] and biases of some tokens."""
        rows = self.standardise(weights.output_rows(tokens)[:, None])[:, 0]
        return rows * rows.shape[1] ** -0.5, self.token_bias[tokens]

    def finish(
        self, products: Tensor, query: Tensor, bias: Tensor, seen: Tensor | None, followers: Tensor | None
    ) -> Tensor:
        """Logits from the products [queries, tokens] of queries and rows.

        `seen` is 1 for the tokens that have occurred, else 0. `followers` holds their columns, or -1 for none.
        """
        if seen is None:
            return products + bias
        bonuses = query[:, -self.n_bonuses :]
        bonus = bonuses[:, :1] + 2 - self.crowding * seen.sum(-1, keepdim=True).log1p()
        logits = torch.addcmul(products + bias, seen, bonus - self.forgiven * bias)
        if followers is None:
            return logits
        return logits.scatter_add_(1, followers.clamp(min=0), ((bonuses[:, 1:] + 0.5) * (followers >= 0)).to(logits))


def make_output(width: int, config: HeadConfig, n_layers: int) -> Output | BorrowedOutput:
    return BorrowedOutput(width, config, n_layers) if config.borrow else Output(width, config)
