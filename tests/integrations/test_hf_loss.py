"""use_linear_cross_entropy, against the same model without it."""

import copy
import pickle

import pytest
import torch
import transformers
from hvp_oracles import distance, repaired

from sgdhess_fused.integrations.hf_loss import use_linear_cross_entropy
from sgdhess_fused.integrations.hf_trainer import HessianTrainer

IDS = torch.arange(24).view(3, 8) * 5 % 31
LABELS = IDS.masked_fill(IDS < 6, -100)
SIZES = dict(vocab_size=31, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
OTHERS = dict(
    intermediate_size=16, num_key_value_heads=1, pad_token_id=0, eos_token_id=1, bos_token_id=2
)


def model_of(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **OTHERS, **options)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def pair(model):
    ours = copy.deepcopy(model)
    use_linear_cross_entropy(ours)
    return ours, model


def with_lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(model_of("llama"), config)


MODELS = {
    "gpt2": lambda: model_of("gpt2"),
    "llama": lambda: model_of("llama"),
    "biased head": lambda: model_of("phi"),
    "auxiliary loss": lambda: model_of("mixtral", output_router_logits=True),
    "lora": with_lora,
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": torch.tensor(40)}])
def test_the_same_loss_and_product(name, options):
    losses, products = [], []
    for model in pair(MODELS[name]()):

        def loss(model=model):
            losses.append(model(IDS, labels=LABELS, **options).loss)
            return losses[-1]

        products.append(repaired(loss, [p for p in model.parameters() if p.requires_grad]))
    torch.testing.assert_close(*losses)
    assert distance(*products) < 1e-5


def test_only_training_with_labels_goes_without_logits():
    ours, theirs = pair(model_of("llama"))
    use_linear_cross_entropy(ours)
    assert ours(IDS, labels=LABELS).logits is None
    assert ours(IDS, labels=LABELS, return_dict=False)[1] is None
    assert torch.equal(ours(IDS).logits, theirs(IDS).logits)
    assert torch.equal(ours.eval()(IDS, labels=LABELS).logits, theirs(IDS).logits)
    assert ours.state_dict().keys() == theirs.state_dict().keys()


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weights(copied):
    ours, _ = pair(model_of("llama"))
    other = copied(ours)
    other(IDS, labels=LABELS).loss.backward()
    assert all(p.grad is None for p in ours.parameters())
    assert all(p.grad is not None for p in other.parameters())


def test_shifted_labels_and_a_bfloat16_model():
    ours, theirs = (
        model(IDS, labels=IDS, shift_labels=LABELS).loss
        for model in pair(model_of("llama").bfloat16())
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("kind", ["gemma2", "granite", "cohere"])
def test_changed_logits_are_refused_and_leave_the_model_whole(kind):
    ours, theirs = pair(model_of(kind, head_dim=8))
    with pytest.raises(RuntimeError, match="scales or caps its logits"):
        ours(IDS, labels=LABELS)
    assert torch.equal(*(model.eval()(IDS, labels=LABELS).loss for model in (ours, theirs)))


def test_other_losses_and_heads_are_refused():
    with pytest.raises(ValueError, match="causal language model"):
        use_linear_cross_entropy(torch.nn.Linear(2, 2))
    model = model_of("llama")
    model.lm_head = torch.nn.Sequential(model.lm_head)
    with pytest.raises(ValueError, match=r"not a plain nn\.Linear"):
        use_linear_cross_entropy(model)


def test_in_the_trainer(tmp_path):
    dataset = [
        {"input_ids": ids, "labels": y, "unused": 0} for ids, y in zip(IDS, LABELS, strict=True)
    ]
    models = pair(model_of("llama"))
    for model in models:
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=3,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=3,
            learning_rate=0.01,
            adam_epsilon=1e-3,
            use_cpu=True,
        )
        HessianTrainer(model, arguments, train_dataset=dataset).train()
    torch.testing.assert_close(*(model.state_dict() for model in models))
