"""Look-ahead, beyond the parity suite."""

import torch
from training import assert_same_weights, build, expected, flat, network, plain, train

from sgdhess_fused import SGDHess


def test_at_a_constant_lr_it_is_torchs_nesterov(backend, device):
    ours, theirs = network(device=device), network(device=device)
    options = dict(lr=0.1, momentum=0.9, weight_decay=0.03)
    ahead = SGDHess(ours.parameters(), lookahead=True, backend=backend, **options)
    nesterov = torch.optim.SGD(theirs.parameters(), nesterov=True, **options)
    assert_same_weights(
        train(ours, ahead, range(6), plain), train(theirs, nesterov, range(6), plain)
    )


def iterate(lr, **options):
    model = network()
    optimizer = build("plain", model.parameters(), lr=lr, lookahead=True, **options)
    return train(model, optimizer, range(3), plain) - 0.9 * flat(optimizer.displacements())


def test_it_matches_the_exact_term_to_first_order():
    errors = [(iterate(lr) - expected("plain", range(3), lr=lr)).norm() for lr in (1e-2, 1e-3)]
    assert 900 < errors[0] / errors[1] < 1100  # lr × an error in m of order ‖d‖²


def test_a_step_at_lr_0_returns_to_the_iterate():
    model = network()
    optimizer = build("plain", model.parameters(), lookahead=True)
    train(model, optimizer, range(3), plain)
    optimizer.param_groups[0]["lr"] = 0.0
    assert_same_weights(train(model, optimizer, [3], plain), iterate(0.1))
