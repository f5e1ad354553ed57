import pytest
import torch


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A folder with a tiny random GPT-2 that has dropout, and a tokenizer of single bytes."""
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("pretrained")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: i for i, token in enumerate(["<|endoftext|>", *alphabet])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=257, n_embd=8, n_layer=2, n_head=2, n_positions=16, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder
