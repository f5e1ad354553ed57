"""After a wrapped optimizer has raised, HessianCorrected is right or refuses."""

import copy
import pickle
import signal

import pytest
import pytorch_optimizer as library
import torch
from memory import peak_bytes
from torch import optim
from training import (
    assert_identical,
    assert_same_weights,
    corrected,
    drop_in,
    flat,
    given_steps,
    loss_at,
    network,
    parameters,
    plain,
    train,
)

from sgdhess_fused import HessianCorrected

pytestmark = pytest.mark.filterwarnings("ignore:Using backward.. with create_graph=True")
FIRST = {
    "adamw": lambda params: optim.AdamW(params, 0.01),
    "writes_to_grad": lambda params: optim.SGD(params, 0.1, 0.8, nesterov=True, foreach=True),
    "counts_in_groups": lambda params: library.AdaBelief(params, 0.01),
}


class Run:
    def __init__(self, way=corrected, steps=2, first="adamw", dtype=torch.float64):
        self.model, self.way, self.steps = network(dtype), way, steps
        self.first = FIRST[first](list(self.model[0].parameters()))
        self.second = optim.AdamW([{"params": [p]} for p in self.model[2].parameters()], 0.01)
        self.optimizer = HessianCorrected(self.first, self.second, lookahead=way is plain)
        self.train(range(steps))
        self.backward(steps)

    def train(self, steps):
        return train(self.model, self.optimizer, steps, self.way)

    def backward(self, t):
        self.optimizer.zero_grad()
        self.way(self.optimizer, loss_at(self.model, t))

    def fail(self, register=None, error=torch.OutOfMemoryError):
        def hook(*_):
            raise error

        with (register or self.second.register_step_pre_hook)(hook), pytest.raises(error):
            self.optimizer.step()

    def fail_halfway(self):
        """The second optimizer updates its first group, and raises at its last."""
        group = self.second.param_groups[1]
        eps, group["eps"] = group["eps"], "not a number"
        with pytest.raises(TypeError):
            self.optimizer.step()
        group["eps"] = eps

    def finish(self):
        self.optimizer.step()
        return self.train([7, 8])


@pytest.mark.parametrize("first", FIRST)
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("way", [corrected, drop_in, plain])
def test_a_retry_steps_no_optimizer_twice(way, steps, first):
    run = Run(way, steps, first)
    before = flat(run.model[2].parameters())
    for error in (torch.OutOfMemoryError, KeyboardInterrupt):
        run.fail(error=error)
        assert_same_weights(flat(run.model[2].parameters()), before, 1e-15)
    assert_same_weights(run.finish(), Run(way, steps, first).finish())


@pytest.mark.parametrize("way", [corrected, plain])
def test_a_failure_before_the_first_optimizer_changes_nothing(way):
    (run := Run(way)).fail(run.first.register_step_pre_hook)
    assert_same_weights(run.train([7, 8]), Run(way).train([7, 8]))


def test_a_post_hook_can_edit_the_weights_of_an_earlier_optimizer():
    run = Run(plain)
    with run.optimizer.at_iterate():
        before = flat(run.model.parameters())
    run.second.register_step_post_hook(lambda *_: run.model[0].weight.detach().clamp_(-0.1, 0.1))
    run.optimizer.step()
    run.optimizer.eval()
    assert run.model[0].weight.abs().max() < 0.1 + 1e-12
    assert_same_weights(flat(run.optimizer.displacements()), flat(run.model.parameters()) - before)


def test_only_one_optimizers_weights_are_copied_at_a_time():
    params = parameters([(256, 256)] * 4)
    optimizer = HessianCorrected(*(optim.SGD([p], 0.1, 0.9) for p in params), lookahead=True)
    given_steps(optimizer, 2)
    assert params[0].nbytes <= peak_bytes(optimizer.step, params[0].device) < 1.1 * params[0].nbytes


@pytest.mark.parametrize("way", [corrected, drop_in, plain])
def test_a_retry_under_a_grad_scaler(way):
    def trained(fails):
        run, scaler = Run(way, dtype=torch.float32), torch.amp.GradScaler("cpu")
        run.optimizer.zero_grad()
        loss = loss_at(run.model, 2)
        loss = run.optimizer.correct(loss) if way is corrected else loss
        scaler.scale(loss).backward(create_graph=way is drop_in)
        if fails:
            hook = run.second.register_step_pre_hook(lambda *_: 1 / 0)
            with hook, pytest.raises(ZeroDivisionError):
                scaler.step(run.optimizer)
        scaler.step(run.optimizer)
        return flat(run.model.parameters())

    assert_same_weights(trained(fails=True), trained(fails=False), 1e-7)


def test_a_first_step_that_fails_halfway_can_be_taken_again():
    (run := Run(steps=0)).fail_halfway()
    assert_identical(run.finish(), Run(steps=0).finish())


def test_after_a_first_step_that_failed_any_batch_may_follow():
    (run := Run(steps=0)).fail_halfway()
    run.optimizer.state_dict()
    twin = Run(steps=0)
    twin.second.zero_grad()
    twin.optimizer.step()
    assert_identical(run.train(range(3, 6)), twin.train(range(3, 6)))


def new_batch(run):
    run.backward(5)


def new_rate(run):
    run.first.param_groups[0]["lr"] /= 2


def new_weights(run):
    run.model[0].bias.data.zero_()


@pytest.mark.parametrize("way", [corrected, plain])
@pytest.mark.parametrize("change", [new_batch, new_rate, new_weights])
def test_another_step_is_refused_while_one_is_unfinished(change, way):
    (run := Run(way)).fail()
    change(run)
    before = flat(run.model.parameters())
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"failed after AdamW.*step\(\) again"):
            run.optimizer.step()
    assert_identical(flat(run.model.parameters()), before)


def test_a_checkpoint_is_refused_until_the_step_is_finished():
    (run := Run()).fail()
    for save in (
        run.optimizer.state_dict,
        run.first.state_dict,
        lambda: pickle.dumps(run.optimizer),
    ):
        with pytest.raises(RuntimeError, match="An earlier step failed"):
            save()
    run.optimizer.step()
    (untroubled := Run()).optimizer.step()
    assert_identical(
        run.optimizer.state_dict()["state"], untroubled.optimizer.state_dict()["state"]
    )


@pytest.mark.parametrize(
    "fail", [Run.fail_halfway, lambda run: run.fail(run.second.register_step_post_hook)]
)
@pytest.mark.parametrize("through_inner", [False, True])
def test_an_optimizer_that_had_begun_is_refused_until_a_checkpoint_is_loaded(fail, through_inner):
    run = Run(plain)
    holders = [run.model, *(run.optimizer.optimizers if through_inner else [run.optimizer])]
    saved = copy.deepcopy([each.state_dict() for each in holders])
    fail(run)
    for each, checkpoint in zip(holders, saved, strict=True):
        with pytest.raises(RuntimeError, match=r"failed inside AdamW.*Load a checkpoint"):
            run.optimizer.step()
        each.load_state_dict(checkpoint)
    assert_identical(run.finish(), Run(plain).finish())


def test_eval_reaches_the_iterate_after_a_failure_inside_an_optimizer():
    (run := Run(plain)).fail_halfway()
    before, after = Run(plain), Run(plain)
    after.optimizer.step()
    for each in (run, before, after):
        each.optimizer.eval()
    want = flat([*after.model[0].parameters(), *before.model[2].parameters()])
    assert_same_weights(flat(run.model.parameters()), want, 1e-15)


def test_a_step_that_ctrl_c_interrupted_is_complete():
    run = Run(plain)
    hook = run.second.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with hook, pytest.raises(KeyboardInterrupt):
            run.optimizer.step()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_identical(run.train([7, 8]), Run(plain).finish())


def test_a_hook_cannot_save_the_wrapper_in_the_middle_of_its_step():
    run = Run(plain)
    run.first.register_step_pre_hook(lambda *_: run.optimizer.state_dict())
    with pytest.raises(RuntimeError, match="in the middle of its step"):
        run.optimizer.step()
