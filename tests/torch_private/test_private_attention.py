import torch
from torch.nn import functional

from sgdhess_fused.torch_private.attention import multi_head_attention_on


def test_the_copy_calls_the_given_attention(monkeypatch):
    module, x, dropouts = torch.nn.MultiheadAttention(8, 2, dropout=0.5), torch.randn(3, 1, 8), []

    def spy(*args, **kwargs):
        dropouts.append(args[4])
        return functional.scaled_dot_product_attention(*args, **kwargs)

    outputs = []
    for forward in (functional.multi_head_attention_forward, multi_head_attention_on(spy)):
        monkeypatch.setattr(functional, "multi_head_attention_forward", forward)
        torch.manual_seed(0)
        outputs.append(module(x, x, x, need_weights=False)[0])
    assert dropouts == [0.5]
    assert torch.equal(*outputs)
