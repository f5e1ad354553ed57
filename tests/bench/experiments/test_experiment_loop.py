"""The loop resumes exactly, and each optimizer's step is what its name says."""

import copy
from dataclasses import replace
from pathlib import Path

import pytest
import sample_data
import torch
from experiments import loop
from experiments.loop import Training, train
from experiments.methods import METHODS
from experiments.run import InputError, Run
from experiments.schedules import schedule_for
from experiments.storm import Storm
from experiments.tasks.characters import Characters
from experiments.tasks.cifar import Cifar
from experiments.tasks.smoothness import Smoothness
from experiments.tasks.synthetic import Synthetic
from experiments.tasks.translation import Translation
from torch.nn.utils import parameters_to_vector

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
SHORT = Run(steps=7, batch=16, evaluate_every=3, lr=0.01, schedule="cosine", warmup=0.3, l2=1e-3)
SHAPE = dict(layers=1, width=8, heads=2)


def images(root, task=Cifar, device=CPU):
    run = replace(SHORT, model={"name": "resnet8"})
    return task(sample_data.cifar_arrays(root), device, side=8), run


def text(root, device=CPU):
    return Characters(sample_data.text_file(root), device, 8), replace(SHORT, model=SHAPE)


def translation(root, device=CPU):
    run = replace(SHORT, model=SHAPE | {"dropout": 0.2})
    return Translation(sample_data.parallel_text(root), device, 60), run


def waves(root, device=CPU):
    return Synthetic(None, device), replace(SHORT, model={"noise": 1.0, "size": 4})


def weights(training):
    return parameters_to_vector(training.model.parameters()).detach()


def without_times(result):
    return result | {"seconds": 0, "curve": [point | {"seconds": 0} for point in result["curve"]]}


@pytest.mark.parametrize(
    ("setup", "optimizer"),
    [
        *((text, name) for name in METHODS),
        *((images, name) for name in ("sgdhess", "storm")),
        (translation, "adaptive"),
        (waves, "sgdhess-full"),
    ],
)
def test_an_interrupted_run_resumes_to_the_same_result(setup, optimizer, tmp_path, monkeypatch):
    task, run = setup(tmp_path)
    run = replace(run, optimizer=optimizer)
    whole = train(task, run, tmp_path / "whole")
    advance, taken = Training.advance, []

    def interrupted(training):
        taken.append(training.step)
        if len(taken) == 5:
            raise KeyboardInterrupt
        return advance(training)

    monkeypatch.setattr(loop, "SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(Training, "advance", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(task, run, tmp_path / "parts")
    resumed = train(task, run, tmp_path / "parts")
    assert taken == [0, 1, 2, 3, 4, 4, 5, 6]
    assert not whole["diverged"]
    assert without_times(resumed) == without_times(whole)


@pytest.mark.gpu
@pytest.mark.parametrize("setup", [images, text, translation, waves])
def test_each_task_trains_on_a_gpu(setup, tmp_path):
    task, run = setup(tmp_path, device=torch.device("cuda:0"))
    result = train(task, replace(run, optimizer="adaptive"), tmp_path)
    assert result["curve"][-1]["step"] == run.steps


def test_tuning_sees_no_test_data_and_scoring_it_later_trains_no_more(tmp_path, monkeypatch):
    task, run = text(tmp_path)
    expected = train(task, run, tmp_path / "direct")["test"]
    assert "test" not in train(task, run, tmp_path, test=False)
    monkeypatch.delattr(Training, "advance")
    assert train(task, run, tmp_path)["test"] == expected


def test_other_data_or_settings_never_reuse_a_result(tmp_path):
    task, run = text(tmp_path)
    (other := tmp_path / "other.txt").write_text("abc" * 100)
    cases = [(task, run), (task, replace(run, l2=1.0)), (Characters(other, CPU, 8), run)]
    assert len({train(*case, tmp_path)["objective"] for case in cases}) == 3


def test_a_diverged_run_has_no_score(tmp_path):
    task, run = text(tmp_path)
    result = train(task, replace(run, lr=1e30), tmp_path)
    assert result["diverged"]
    assert not {"test", "objective"} & set(result)


def test_a_damaged_checkpoint_is_named(tmp_path):
    task, run = text(tmp_path)
    train(task, run, tmp_path, test=False)
    (checkpoint,) = tmp_path.glob("*.pt")
    checkpoint.write_bytes(checkpoint.read_bytes()[:500])
    with pytest.raises(InputError, match=f"{checkpoint.name} is damaged. Delete it"):
        train(task, run, tmp_path)


def test_the_quarter_batch_is_exact_when_the_quarters_are_alike(tmp_path):
    task, run = text(tmp_path)
    (quarter,) = next(task.batches(replace(run, batch=2), 0))
    ends = {}
    for name in ("sgdhess", "sgdhess-quarter", "sgd"):
        training = Training(task, replace(run, optimizer=name, lr=0.3))
        training.batches = iter([(quarter.repeat(4, 1),)] * 4)
        for _ in range(4):
            training.advance()
        ends[name] = weights(training)
    torch.testing.assert_close(ends["sgdhess-quarter"], ends["sgdhess"])
    assert (ends["sgd"] - ends["sgdhess"]).abs().max() > 1e-3


def test_the_clip_comes_before_the_step(tmp_path):
    task, run = text(tmp_path)
    training = Training(task, replace(run, lr=1, warmup=0, l2=0, options={"clip_grad_norm": 0.01}))
    before = weights(training)
    training.advance()
    assert torch.dist(weights(training), before) == pytest.approx(0.01, rel=1e-3)
    with pytest.raises(InputError, match="clip_grad_norm"):
        Training(task, replace(training.run, optimizer="storm"))


def test_storm_follows_its_formula():
    k, c, w, decay = 0.3, 4.0, 0.5, 0.1
    x = torch.tensor([1.0, -2.0], dtype=torch.float64)
    param = x.clone().requires_grad_()
    optimizer = Storm([param], lr=k, c=c, w=w, weight_decay=decay)
    previous, d, eta, squares = None, None, None, 0.0
    for z in (1.0, 0.5, 2.0, 1.5):
        optimizer.step(lambda z=z: (z * param.sin()).sum().backward())
        g = z * x.cos() + decay * x
        if d is None:
            d = g
        else:
            d = g + (1 - min(1, c * eta**2)) * (d - z * previous.cos() - decay * previous)
        squares += (z * x.cos()).square().sum()
        eta = k / (w + squares) ** (1 / 3)
        previous, x = x, x - eta * d
        torch.testing.assert_close(param.detach(), x)


def test_storms_two_passes_share_their_dropout(tmp_path, monkeypatch):
    task, run = translation(tmp_path)
    training = Training(task, replace(run, optimizer="storm"))
    masks = []
    training.model.dropout.register_forward_hook(lambda _, __, out: masks.append(out == 0))
    for _ in range(3):
        training.advance()
    _, second, second_again, third, _ = masks[::2]  # each pass embeds the source, then the target
    assert second.any()
    assert torch.equal(second, second_again)
    assert not torch.equal(second[:, :4], third[:, :4])


@pytest.mark.parametrize(("task", "optimizer"), [(Cifar, "storm"), (Smoothness, "sgd")])
def test_extra_passes_leave_batch_norms_statistics_alone(task, optimizer, tmp_path):
    task, run = images(tmp_path, task)
    training = Training(task, replace(run, optimizer=optimizer))
    for _ in range(3):
        training.advance()
    assert training.model[0][1].num_batches_tracked == 3


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_the_smoothness_ratio_is_that_of_two_plain_gradients(mode, tmp_path):
    task, run = images(tmp_path, Smoothness)
    training = Training(task, run)
    before = copy.deepcopy(training.model)
    training.advance()
    assert training.model.training
    before.load_state_dict(dict(training.model.named_buffers()), strict=False)
    models = [model.train(mode == "train") for model in (before, training.model)]
    batch = next(task.batches(run, 1))

    def joined(tensors):  # parameters_to_vector refuses channels-last tensors.
        return torch.cat([tensor.flatten() for tensor in tensors])

    moved = torch.dist(*(joined(model.parameters()) for model in models))
    for name, rows in {"one": 1, "batch": run.batch}.items():
        part = tuple(tensor[:rows] for tensor in batch)
        grads = (torch.autograd.grad(task.loss(m, part), list(m.parameters())) for m in models)
        expected = torch.dist(*map(joined, grads)) / moved
        assert training.tallies[0][f"max_ratio_{mode}_{name}"] == pytest.approx(
            expected.item(), rel=1e-4
        )


def test_the_papers_schedules():
    def rates(schedule, losses):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        scheduler = schedule_for(optimizer, Run(steps=len(losses), schedule=schedule))
        for loss in losses:
            yield optimizer.param_groups[0]["lr"]
            optimizer.step()
            scheduler.step(*[loss] * (schedule == "plateau"))

    assert list(rates("steps", [0] * 160)) == pytest.approx([1] * 80 + [0.1] * 40 + [0.01] * 40)
    assert list(rates("plateau", [-5, -6, -6, -5, -6, -7])) == [1, 1, 1, 1, 1, 0.5]


def test_the_translator_learns_to_translate(tmp_path):
    task, run = translation(tmp_path)
    task.text["test"], task.encoded["test"] = task.text["train"], task.encoded["train"]
    shape = dict(layers=1, width=32, heads=2, dropout=0.0)
    run = replace(run, optimizer="adamw", steps=200, evaluate_every=200, batch=32, model=shape)
    assert train(task, run, tmp_path)["test"]["bleu"] > 60


def test_padding_changes_no_translation_loss(tmp_path):
    task, run = translation(tmp_path)
    model, batch = task.model(run).eval(), next(task.batches(run, 0))
    alone = [tuple(row[row != 0][None] for row in pair) for pair in zip(*batch, strict=True)]
    assert len({source.shape for source, _ in alone}) > 1
    expected = torch.stack([task.loss(model, pair) for pair in alone]).mean()
    torch.testing.assert_close(task.loss(model, batch), expected)


def test_the_synthetic_problem_has_the_constants_it_claims():
    torch.manual_seed(0)
    task, run = Synthetic(None, CPU), Run(model={"noise": 0.7, "size": 8})
    model = task.model(run)
    known, batches = model.constants(), task.batches(run, 0)
    phases = torch.stack([next(batches)[0] for _ in range(4000)])

    def f(x, phase):
        return torch.func.functional_call(model, {"x": x}, phase)

    x, unit = model.x.detach(), torch.full((8,), 8**-0.5, dtype=torch.float64)
    grads = torch.vmap(torch.func.grad(f), (None, 0))(x, phases)
    hessians = torch.vmap(torch.func.jacrev(torch.func.grad(f)), (None, 0))(x, phases)
    torch.testing.assert_close(grads.mean(0), model.gradient(), atol=0.015, rtol=0)
    assert grads.var(0).sum().sqrt() == pytest.approx(known["sigma_G"], rel=0.02)
    assert (hessians @ unit).var(0).sum().sqrt() == pytest.approx(known["sigma_H"], rel=0.02)
    assert grads.norm(dim=1).max() <= known["G"]
    curvatures = torch.linalg.eigvalsh(hessians.mean(0))
    assert -known["L"] <= curvatures.min() < 0


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """The sample is this run after four steps."""
    task, run = waves(tmp_path)
    run = replace(run, optimizer="sgdhess-full")
    saved = torch.load(Path(__file__).with_name("run_format_1.pt"), weights_only=True)
    resumed, whole = Training(task, run, saved), Training(task, run)
    assert resumed.step == 4
    assert resumed.finish(tmp_path / "resumed.pt")
    assert whole.finish(tmp_path / "whole.pt")
    torch.testing.assert_close(weights(resumed), weights(whole))


def test_the_iterate_is_what_is_scored(tmp_path):
    task, run = text(tmp_path)
    training = Training(task, replace(run, optimizer="adamhess-lookahead"))
    training.advance()
    scores, ahead = training.evaluate("test"), task.evaluate(training.model, "test")
    training.optimizer.eval()
    assert scores == pytest.approx(task.evaluate(training.model, "test"), abs=1e-6)
    assert scores != pytest.approx(ahead, abs=1e-4)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_recipe_without_its_parts_is_its_baseline(name, tmp_path):
    def trained(optimizer, **options):
        task, run = text(tmp_path)
        options |= {"clip_grad_norm": 0.1, "momentum": 0.7}
        training = Training(task, replace(run, optimizer=optimizer, decay=0.5, options=options))
        for _ in range(4):
            training.advance()
        return task.evaluate(training.model, "test")["loss"]

    baseline = pytest.approx(trained(f"torch-{name}"), abs=1e-5)
    assert trained(f"{name}-recipe") == baseline
    pushed = dict(extrapolation=0.9, extrapolation_beta=0.5, extrapolation_start=0)
    assert trained(f"{name}-recipe", **pushed) != baseline
    assert trained(f"{name}-recipe", correction=1.0) != baseline


def test_each_text_of_a_folder_is_split_on_its_own(tmp_path):
    (tmp_path / "1.txt").write_text("a" * 180 + "b" * 10 + "c" * 10)
    (tmp_path / "2.txt").write_text("d" * 360 + "e" * 20 + "f" * 20)
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    task = Characters(tmp_path, CPU, 8)
    counts = [ids.bincount(minlength=6).tolist() for ids in (task.train, *task.held_out.values())]
    assert counts == [[180, 0, 0, 360, 0, 0], [0, 10, 0, 0, 20, 0], [0, 0, 10, 0, 0, 20]]


def test_fine_tuning_trains_the_last_blocks_and_keeps_no_checkpoint(tmp_path, monkeypatch):
    from experiments.tasks import pretrained
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=384, n_embd=8, n_layer=2, n_head=2, tokenizer_class="ByT5Tokenizer"
    )
    for part in (GPT2LMHeadModel(config), ByT5Tokenizer()):
        part.save_pretrained(tmp_path / "model")
    monkeypatch.setattr(pretrained, "MODEL", tmp_path / "model")
    task = pretrained.Pretrained(
        sample_data.text_file(tmp_path), CPU, 8, trained_blocks=1, held_out=4
    )
    run = replace(SHORT, optimizer="adamhess-lookahead")
    trained = [name for name, p in task.model(run).named_parameters() if p.requires_grad]
    assert trained and all(name.startswith("transformer.h.1.") for name in trained)
    curve = train(task, run, tmp_path / "runs", test=False)["curve"]
    assert curve[-1]["loss"] < curve[0]["loss"]
    assert [path.suffix for path in (tmp_path / "runs").iterdir()] == [".json"]
