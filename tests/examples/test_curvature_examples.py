"""examples/spectrum.py and examples/theorem_settings.py."""

import re

import pytest
import spectrum
import theorem_settings
import torch
import transformers

pytestmark = pytest.mark.slow

TEXT = "Four sequences of eight bytes, and a few more."


@pytest.fixture
def measure(pretrained, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8-sig")
    paths = [text, "--model", pretrained, "--plot", tmp_path / "plot.png"]
    options = "--context 8 --batch-size 3 --parameters h.1.ln_1.bias "
    return lambda changes="": spectrum.main([*map(str, paths), *(options + changes).split()])


def test_the_spectrum_is_that_of_the_dense_hessian(measure, pretrained, tmp_path, capsys):
    measure()
    printed = capsys.readouterr().out
    model = transformers.GPT2LMHeadModel.from_pretrained(pretrained, attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained)
    ids = torch.tensor(tokenizer(TEXT)["input_ids"][:32]).view(4, 8)

    def loss(bias):
        weights = {"transformer.h.1.ln_1.bias": bias}
        return torch.func.functional_call(model, weights, ids, {"labels": ids}).loss

    dense = torch.autograd.functional.hessian(loss, model.transformer.h[1].ln_1.bias.detach())
    values = map(float, re.search("Top eigenvalues: (.*)", printed)[1].split(", "))
    expected = torch.linalg.eigvalsh(dense).flip(0)
    assert list(values) == pytest.approx(expected[:3].tolist(), rel=2e-3)
    trace, error = map(float, re.search("Trace: (.*) ± (.*)", printed).groups())
    assert abs(trace - dense.trace()) < 4 * error
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("--context 17", "at most 16 tokens"),
        ("--sequences 9", "46 tokens, but 72 are needed"),
        ("--parameters h.2.", "No parameter"),
    ],
)
def test_the_spectrum_refuses_what_it_cannot_measure(measure, changes, message):
    with pytest.raises(SystemExit, match=message):
        measure(changes)


def test_each_algorithm_learns_at_its_theorems_settings(capsys, monkeypatch):
    load = theorem_settings.load_digits  # A part of the data is quicker to measure.
    monkeypatch.setattr(theorem_settings, "load_digits", lambda **o: [a[:256] for a in load(**o)])
    theorem_settings.main(["--steps", "100"])
    first, *last = map(float, re.findall(r"loss:? (\d+\.\d+)", capsys.readouterr().out))
    assert len(last) == 3
    assert max(last) < first / 2
