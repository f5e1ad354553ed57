"""examples/finetune_lm.py, on a tiny random GPT-2 with dropout and a tokenizer of single bytes."""

import os
import shutil
import signal
import subprocess
import sys
import unicodedata
from pathlib import Path

import finetune_files
import finetune_lm
import psutil
import pytest
import torch
import transformers
from training import assert_identical, assert_same_weights, flat
from two_processes import ON_CPU, environment, launcher, torchrun

pytestmark = pytest.mark.slow

TEXT = "".join(f"{n} café, Ελληνικά, 日本語 and עברית.\n" for n in range(6))


@pytest.fixture(autouse=True)
def like_the_subprocesses(monkeypatch):
    """The device and the thread count decide the last bits."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(TEXT.encode())
    return path


@pytest.fixture
def command(pretrained, text, tmp_path):
    def arguments(output, *changes):
        options = (
            f"--context 16 --batch-size 2 --accumulate 2 --steps 3 --lr 0.01 {' '.join(changes)}"
        )
        paths = [text, "--model", pretrained, "--output", tmp_path / output]
        return [*map(str, paths), *options.split()]

    return arguments


@pytest.fixture
def weights(tmp_path):
    def load(output):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / output / "model")
        return flat(model.parameters())

    return load


@pytest.fixture
def run(command, weights):
    def finetune(output, *changes):
        finetune_lm.main(command(output, *changes))
        return weights(output)

    return finetune


@pytest.fixture
def no_model(monkeypatch):
    def forbid():
        monkeypatch.setattr(finetune_lm, "Run", lambda *_: pytest.fail("The model was loaded."))

    return forbid


def test_a_killed_run_resumes_to_the_same_bits(command, run, tmp_path, capsys):
    options = "--steps 16 --save-every 1 --correct-every 3"  # more than an epoch
    program = [sys.executable, finetune_lm.__file__, *command("killed", options)]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    with subprocess.Popen(program, env=os.environ | ON_CPU, **pipes) as process:
        next(line for line in process.stdout if line.startswith("step 2: training loss"))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    saved = torch.load(tmp_path / "killed" / "checkpoint.pt")["step"]
    assert 2 <= saved < 16

    resumed = run("killed", options)
    assert f"step {saved}: held-out" in capsys.readouterr().out
    assert_identical(resumed, run("whole", options))
    losses = [line for line in capsys.readouterr().out.splitlines() if "held-out" in line]
    before, after = (float(line.split()[-1]) for line in losses)
    assert after < before - 0.3


def test_a_write_cut_short_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def write_half(checkpoint, file):
        file.write(b"PK")
        raise KeyboardInterrupt

    path = tmp_path / "checkpoint.pt"
    finetune_files.save_checkpoint(path, {"settings": {}, "step": 1})
    monkeypatch.setattr(torch, "save", write_half)
    with pytest.raises(KeyboardInterrupt):
        finetune_files.save_checkpoint(path, {"settings": {}, "step": 2})
    assert finetune_files.load_checkpoint(path, {})["step"] == 1


def test_two_processes_train_as_one_with_twice_the_accumulation(command, run, weights):
    torchrun(finetune_lm.__file__, *command("two", "--precision fp32"))
    alone = "--precision fp32 --accumulate 4"
    # Adam's division turns fp32 rounding of gradients that should be zero into steps.
    assert_same_weights(weights("two"), run("one", alone), 1e-4)
    assert (weights("two") - run("adamw", alone, "--correction 0")).abs().max() > 1e-2
    with pytest.raises(SystemExit, match="number of processes was 2 and is now 1"):
        run("two", "--precision fp32")


WITHOUT_THE_LIMIT = f"""
import runpy, sys, sgdhess_fused
sgdhess_fused.AdamHess.__init__.__kwdefaults__["max_correction"] = None
sys.path.insert(0, {str(Path(finetune_lm.__file__).parent)!r})
runpy.run_path({finetune_lm.__file__!r}, run_name="__main__")
"""


def test_a_killed_fsdp2_run_resumes_to_the_same_bits(command, run, weights, tmp_path, monkeypatch):
    """The limit is off, because under FSDP2 it acts on the micro-batches of all ranks together."""
    monkeypatch.setitem(finetune_lm.AdamHess.__init__.__kwdefaults__, "max_correction", None)
    (script := tmp_path / "unlimited.py").write_text(WITHOUT_THE_LIMIT, encoding="utf-8")
    options = "--precision fp32 --steps 8 --save-every 1"
    killed = [str(script), *command("killed", options, "--fsdp")]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    with psutil.Popen([sys.executable, *launcher(), *killed], env=environment(), **pipes) as agent:
        next(line for line in agent.stdout if line.startswith("step 2: training loss"))
        for process in (*agent.children(), agent):
            process.kill()
    assert 2 <= torch.load(tmp_path / "killed" / "checkpoint.pt")["step"] < 8

    torchrun(*killed)
    torchrun(str(script), *command("whole", options, "--fsdp"))
    assert_identical(weights("killed"), weights("whole"))
    assert_same_weights(weights("whole"), run("one", options, "--accumulate 4"), 1e-4)
    sizes = {
        (tmp_path / name / "model/model.safetensors").stat().st_size for name in ("whole", "one")
    }
    assert len(sizes) == 1  # the tied head is left out
    with pytest.raises(SystemExit, match="--fsdp was True and is now False"):
        run("whole", options)
    with pytest.raises(SystemExit, match="Start them with torchrun"):
        run("alone", "--fsdp")


def test_a_checkpoint_that_knows_of_no_fsdp_is_one_without(tmp_path):
    finetune_files.save_checkpoint(path := tmp_path / "checkpoint.pt", {"settings": {}, "step": 1})
    assert finetune_files.load_checkpoint(path, {"--fsdp": False})["step"] == 1


def test_a_finished_run_is_left_as_it_is(run):
    assert_identical(run("out"), run("out", "--save-every 2"))


def test_resuming_with_other_settings_or_text_is_refused(run, text, no_model):
    run("out")
    no_model()
    for change in ("--lr 0.02", "--steps 4", "--seed 1", "--precision fp32", "--correct-every 2"):
        with pytest.raises(SystemExit, match="{} was .* and is now {}".format(*change.split())):
            run("out", change)
    text.write_bytes(TEXT.replace("3", "4").encode())
    with pytest.raises(SystemExit, match="text's hash was"):
        run("out")


def flipped(data, place, bits=0xFF):
    return data[:place] + bytes([data[place] ^ bits]) + data[place + 1 :]


def with_a_damaged_weight(path):
    weight = max(torch.load(path)["model"].values(), key=torch.numel)
    return flipped(data := path.read_bytes(), data.index(weight.numpy().tobytes()), 1)


def test_a_damaged_checkpoint_is_refused_and_left_in_place(run, tmp_path):
    run("out", "--steps 1")
    path = tmp_path / "out" / "checkpoint.pt"
    for damaged in (b"", path.read_bytes()[:1000], with_a_damaged_weight(path)):
        path.write_bytes(damaged)
        with pytest.raises(SystemExit, match=r"damaged.*Restore it"):
            run("out", "--steps 1")
        assert path.read_bytes() == damaged


def test_a_damaged_checkpoint_is_refused_under_fsdp2(command, tmp_path):
    torchrun(*(program := [finetune_lm.__file__, *command("out", "--steps 1 --fsdp")]))
    path = tmp_path / "out" / "checkpoint.pt"
    path.write_bytes(with_a_damaged_weight(path))
    with pytest.raises(AssertionError, match="fails its checksum"):
        torchrun(*program)


def test_no_changed_byte_and_no_truncation_loads_as_other_values(tmp_path):
    saved = {"settings": {}, "step": 3, "model": {"weight": torch.arange(1.0, 9.0)}}
    finetune_files.save_checkpoint(path := tmp_path / "checkpoint.pt", saved)
    data, refused = path.read_bytes(), 0
    for place in range(len(data)):
        for damaged in (data[:place], flipped(data, place), flipped(data, place, 1)):
            path.write_bytes(damaged)
            try:  # padding and dates do not matter
                assert_identical(finetune_files.load_checkpoint(path, {}), saved)
            except finetune_files.InputError:
                refused += 1
    assert refused > len(data)


def test_a_truncated_pretrained_model_is_refused(run, pretrained, tmp_path):
    weights = shutil.copytree(pretrained, tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(SystemExit, match="Cannot load --model"):
        run("out", f"--model {weights.parent}")


def test_a_damaged_export_is_written_again_from_the_checkpoint(run, tmp_path):
    """A safetensors file has no checksum, but a resumed run does not read it."""
    intact, export = run("out", "--steps 1").clone(), tmp_path / "out/model/model.safetensors"
    export.write_bytes(flipped(data := export.read_bytes(), len(data) - 2))
    assert_identical(run("out", "--steps 1"), intact)


def test_a_bom_line_endings_and_decomposed_accents_change_nothing(run, text):
    clean = run("clean", "--steps 1")
    variants = ["\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), unicodedata.normalize("NFD", TEXT)]
    for number, variant in enumerate(variants):
        text.write_bytes(variant.encode())
        assert finetune_files.read_text(text) == TEXT
        assert_identical(run(str(number), "--steps 1"), clean)


BAD_FILES = {
    "missing": (None, "Cannot read .*text.txt: No such file"),
    "empty": (b"", "is empty"),
    "blank": (b"\xef\xbb\xbf \r\n", "is empty"),
    "short": (b"x" * 31, "too short: it has 31 tokens.* 32"),
    "latin-1": ("one\ntwo\ncafé\n".encode("latin-1"), r"not UTF-8 \(see byte 11\)"),
    "utf-16": (TEXT.encode("utf-16"), r"not UTF-8 \(see byte 0\)"),
    "utf-16-le": (("plain " * 20).encode("utf-16-le"), "NUL bytes"),
}


@pytest.mark.parametrize(("content", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_refused_before_the_model_loads(content, message, run, text, no_model):
    no_model()
    text.unlink()
    if content is not None:
        text.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run("out")


def test_a_context_beyond_the_models_is_refused(run, no_model):
    no_model()
    with pytest.raises(SystemExit, match="at most 16 tokens"):
        run("out", "--context 17")


def test_divergence_stops_the_run_before_it_is_saved(run, tmp_path):
    with pytest.raises(SystemExit, match="diverged at step 2"):
        run("out", "--lr 1e30 --save-every 1")
    assert torch.load(tmp_path / "out" / "checkpoint.pt")["step"] == 1
