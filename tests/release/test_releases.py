"""What each release offered and stored still works. record.py made each folder."""

import json
import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from public_api import arguments
from record import OPTIONS, take_steps

RELEASES = [path.parent for path in sorted(Path(__file__).parent.glob("*/api.json"))]
PINNED = [
    pytest.param(path, then, id=f"{release.name}-{path}")
    for release in RELEASES
    for path, then in json.loads((release / "api.json").read_text(encoding="utf-8")).items()
]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def keeps_every_call(then, now):
    """The old arguments stay as they were, and a new one is optional and comes after them."""
    added = [argument for argument in now if argument not in then]
    by_position = [[a for a in each if a[1] != "KEYWORD_ONLY"] for each in (then, now)]
    return (
        all(argument in now for argument in then)
        and by_position[1][: len(by_position[0])] == by_position[0]
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def test_the_first_release_is_pinned():
    assert "455e0e1" in [release.name for release in RELEASES]


@pytest.mark.parametrize(("path", "then"), PINNED)
def test_a_public_name_keeps_its_arguments(path, then):
    now = arguments(pkgutil.resolve_name(path))
    assert keeps_every_call(then, now), now


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, d=3, *, e=4, c=2: 0, True),
        (lambda a, b=2, *, c=2: 0, False),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, d=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_what_counts_as_a_break(now, is_kept):
    assert keeps_every_call(arguments(lambda a, b=1, *, c=2: 0), arguments(now)) is is_kept


@each_release
@pytest.mark.parametrize("name", OPTIONS)
def test_a_pickled_optimizer_goes_on_as_the_release_did(release, name):
    sample = torch.load(release / f"{name}.pt", weights_only=True)
    optimizer = pickle.loads(sample["pickle"])
    assert type(optimizer).__name__ == name
    assert optimizer.stats()["skips"] == 1
    wide, narrow = take_steps(optimizer, [3, 4])
    torch.testing.assert_close(wide, sample["weights_later"][0], rtol=0, atol=1e-7)
    torch.testing.assert_close(narrow, sample["weights_later"][1], rtol=0, atol=0)


@each_release
def test_other_pickles_open_before_the_package_is_imported(release):
    program = (
        "import pickle, sys\n"
        "layer, schedule, report, checkpoint = pickle.load(sys.stdin.buffer)\n"
        "import torch\n"
        "print(checkpoint(layer, torch.ones(())).item(), schedule.get_last_lr(), report.ok)"
    )
    pickled = (release / "other_objects.pickle").read_bytes()
    done = subprocess.run([sys.executable, "-c", program], input=pickled, capture_output=True)
    assert done.stdout == b"1.0 [0.25] True\n", done.stderr.decode()
