"""The comparison with other libraries: the bytes that it counts, and its chart."""

from unittest import mock

import contenders
import pytest
import torch
import update_chart
from peers import PEERS, tensors_in
from update_report import Row


def test_the_bytes_inside_a_tensor_subclass_are_counted():
    weight = torch.zeros(256, 256)
    optimizer = PEERS["torchao"].build([weight], 0.1)
    state = {name: optimizer._new_buffer(weight, signed=True) for name in "mv"}
    assert 2 < sum(t.nbytes for t in tensors_in(state)) / weight.numel() < 2.1


def test_a_peer_that_cannot_run_says_why():
    assert "does not take torch.float32 on cpu" in PEERS["apex"].obstacle(torch.zeros(1))
    absent = PEERS["torchao"]._replace(module="absent.optim")
    assert absent.obstacle(torch.zeros(1)) == "absent is not installed"


@pytest.mark.parametrize(("case", "clips"), [("adam", False), ("clipped-adam", True)])
def test_a_peer_clips_where_we_do(case, clips):
    weight = torch.zeros(4, requires_grad=True)
    weight.grad = torch.ones(4)
    stand_in = PEERS["deepspeed"]._replace(module="torch.optim", name="AdamW")
    with mock.patch.object(torch.nn.utils, "clip_grad_norm_") as clip:
        contenders.peer(stand_in, contenders.CASES[case], [weight]).run()
    assert clip.called == clips
    assert weight.any()


def test_the_chart_shows_the_rows_that_clip():
    def row(case, contender, ratio):
        return Row("gpt2", "bfloat16", case, contender, 1, "", ratio, None, 0, 0, 0, 0, 6)

    rows = [row("int8-adam", "native", 0.5), row("int8-adam", "torchao", 3), row("adam", "apex", 1)]
    time, _ = update_chart.chart(rows).axes
    assert [bar.get_width() for bar in time.patches] == [3, 0.5]
