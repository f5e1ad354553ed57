"""A Llama-shaped model: RMSNorm, rotary embeddings, grouped queries and SwiGLU."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Block(nn.Module):
    def __init__(self, width: int, hidden: int, head_width: int, key_heads: int) -> None:
        super().__init__()
        self.head_width = head_width
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        widths = width, key_heads * head_width, key_heads * head_width
        self.qkv = nn.ModuleList(nn.Linear(width, each, bias=False) for each in widths)
        self.projection = nn.Linear(width, width, bias=False)
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (f(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for f in self.qkv)
        attended = functional.scaled_dot_product_attention(
            _rotated(q, cos, sin), _rotated(k, cos, sin), v, is_causal=True, enable_gqa=True
        )
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """The defaults are the sizes of Llama 3.2 1B."""

    def __init__(
        self,
        layers: int = 16,
        width: int = 2048,
        hidden: int = 8192,
        head_width: int = 64,
        key_heads: int = 8,
        vocabulary: int = 128256,
    ) -> None:
        super().__init__()
        self.head_width = head_width
        self.tokens = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(
            Block(width, hidden, head_width, key_heads) for _ in range(layers)
        )
        self.norm = nn.RMSNorm(width)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        rates = torch.logspace(0, -5, self.head_width // 2, device=ids.device).repeat(2)
        angles = torch.arange(ids.shape[1], device=ids.device)[:, None] * rates
        x, cos, sin = self.tokens(ids), angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        logits = functional.linear(self.norm(x), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
