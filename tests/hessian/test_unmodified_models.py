"""Whole models, as their libraries build them."""

import pytest
import torch
from hvp_oracles import (
    by_differences,
    by_math_attention,
    curved,
    distance,
    drop_in_within_context,
    flat,
    leaves,
    node_names,
    repaired,
)
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence

from sgdhess_fused import SGDHess
from sgdhess_fused.integrations.hf_checkpointing import enable_checkpointing

FUSED = "ScaledDotProductFlashAttentionForCpuBackward0"
both_ways = pytest.mark.parametrize("way", [repaired, drop_in_within_context])


@both_ways
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_transformer(way, dropout):
    torch.manual_seed(0)
    model = nn.Transformer(8, 2, 1, 1, 16, dropout, batch_first=True).double()
    source, target = leaves((2, 9, 8), (2, 6, 8))
    masks = {
        "tgt_mask": model.generate_square_subsequent_mask(6, dtype=torch.float64),
        "src_key_padding_mask": torch.arange(9) >= torch.tensor([[9], [5]]),
    }
    params = list(model.parameters())

    def loss():
        return curved(model(source, target, **masks))

    assert dropout or FUSED in node_names(loss())
    assert distance(way(loss, params), by_math_attention(loss, params)) < 1e-12


@both_ways
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "bias": False}])
@pytest.mark.parametrize("packed", [False, True])
def test_recurrent(way, kind, options, packed):
    def problem(dtype):
        torch.manual_seed(0)
        rnn, (x,) = kind(4, 5, 2, **options).to(dtype), leaves((6, 3, 4), dtype=dtype)

        def loss():
            return curved(rnn(pack_padded_sequence(x, [6, 4, 1]))[0].data if packed else rnn(x)[0])

        return loss, list(rnn.parameters())

    # fp32 takes oneDNN's fused LSTM, which float64 never does.
    assert distance(way(*problem(torch.float32)), by_differences(*problem(torch.float64))) < 1e-5


def hugging_face(name, lora=False):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = torch.randint(30, (2, 12))
    padded = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    batch = {"input_ids": ids, "labels": ids, "attention_mask": padded}
    if name == "GPT-2":
        config = transformers.GPT2Config(vocab_size=30, bos_token_id=0, eos_token_id=0, **sizes)
        model, adapted = transformers.GPT2LMHeadModel(config), ["c_attn"]
    elif name == "Llama":
        config = transformers.LlamaConfig(
            vocab_size=30, intermediate_size=24, num_key_value_heads=2, **sizes
        )
        model, adapted = transformers.LlamaForCausalLM(config), ["q_proj", "v_proj"]
        del batch["attention_mask"]
    elif name == "BERT":
        # Its padding row is looked up and also tied to the output layer.
        ids[1, 7:] = 0
        config = transformers.BertConfig(vocab_size=30, intermediate_size=24, **sizes)
        model, adapted = transformers.BertForMaskedLM(config), "all-linear"
    else:
        config = transformers.ViTConfig(image_size=8, patch_size=4, intermediate_size=24, **sizes)
        model, adapted = transformers.ViTForImageClassification(config), "all-linear"
        batch = {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])}
    if lora:
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(
            r=2,
            target_modules=adapted,
            init_lora_weights=False,
            lora_dropout=0.1,
            fan_in_fan_out=name == "GPT-2",
        )
        model = peft.get_peft_model(model, config)
    return model, lambda: model(**batch).loss, [p for p in model.parameters() if p.requires_grad]


every_model = pytest.mark.parametrize("name", ["GPT-2", "Llama", "BERT", "ViT"])
with_and_without_lora = pytest.mark.parametrize("lora", [False, True], ids=["full", "LoRA"])


@every_model
@with_and_without_lora
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_hugging_face(name, lora, training):
    model, loss, params = hugging_face(name, lora)
    model.train(training)
    assert training or FUSED in node_names(loss())
    if name == "BERT":
        # torch's own product is wrong along the padding row.
        model.double()
        want = by_differences(loss, params, step=1e-7)
    else:
        want = by_math_attention(loss, params)
    for way in (repaired, drop_in_within_context):
        assert distance(way(loss, params), want) < 1e-5


@every_model
@with_and_without_lora
def test_hugging_face_checkpointing(name, lora):
    model, loss, params = hugging_face(name, lora)
    model.train()
    want = repaired(loss, params)
    enable_checkpointing(model)
    assert "_BlockBackward" in node_names(loss())
    assert distance(repaired(loss, params), want) < 1e-5


@pytest.mark.parametrize("checkpointed", [False, True])
def test_training_a_hugging_face_model(checkpointed):
    def displacement(exact_by_math):
        model, loss_fn, params = hugging_face("Llama")
        if checkpointed and not exact_by_math:
            enable_checkpointing(model)
        opt, start = SGDHess(params, lr=0.05), flat(params, params)
        for _ in range(3):
            opt.zero_grad()
            if exact_by_math:
                with sdpa_kernel(SDPBackend.MATH):
                    loss_fn().backward(create_graph=True)
            else:
                opt.correct(loss_fn()).backward()
            opt.step()
        return flat(params, params) - start

    assert distance(displacement(False), displacement(True)) < 1e-5


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "qwen3_moe"])
def test_an_auxiliary_loss_gives_the_same_weights_with_checkpointing(kind):
    transformers = pytest.importorskip("transformers")
    ids = torch.arange(24).view(3, 8) * 5 % 31

    def displacement(coefficient, checkpointed):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            kind, vocab_size=31, hidden_size=16, intermediate_size=16, moe_intermediate_size=8,
            shared_expert_intermediate_size=8, num_hidden_layers=2, num_attention_heads=2,
            num_key_value_heads=1, num_experts=4, num_experts_per_tok=2, initializer_range=0.2,
            output_router_logits=True, router_aux_loss_coef=coefficient, use_cache=False,
        )  # fmt: skip
        model = transformers.AutoModelForCausalLM.from_config(config).train()
        if checkpointed:
            enable_checkpointing(model)
        params = list(model.parameters())
        opt, start = SGDHess(params, lr=0.02), flat(params, params)
        for _ in range(3):
            opt.zero_grad()
            opt.correct(loss := model(ids, labels=ids).loss).backward()
            opt.step()
        assert ("_BlockBackward" in node_names(loss)) == checkpointed
        return flat(params, params) - start

    want = displacement(1.0, False)
    assert distance(displacement(1.0, True), want) < 1e-5
    assert distance(displacement(0.0, True), want) > 1e-2


def test_checkpointing_refuses_other_models():
    with pytest.raises(ValueError, match=r"Linear is not a transformers model"):
        enable_checkpointing(nn.Linear(2, 2))
