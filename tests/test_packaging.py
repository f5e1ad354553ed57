"""Installs the package as users do, under pip's build isolation, and looks at what they get."""

import importlib.util
import os
import shutil
import site
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from sgdhess_fused import __version__

ROOT = Path(__file__).resolve().parents[1]
NO_COMPILER = {"CXX": "no-such-compiler"}
# Unoptimized code builds several times sooner, and these tests time nothing.
NO_NVCC = {"CUDA_HOME": str(ROOT / "no-such-toolkit"), "CXXFLAGS": "-O0 -Dalways_inline="}
ONE_STEP = """
import torch, sgdhess_fused, importlib.util as u
x = torch.ones(3, requires_grad=True)
x.grad = torch.ones(3)
optimizer = sgdhess_fused.SGDHess([x], lr=0.25)
optimizer.step()
print(optimizer.backend, x.sum().item(), sgdhess_fused.__file__)
assert any(u.find_spec("sgdhess_fused.kernels").submodule_search_locations)
"""


def run(*command, cwd, check=True, **variables):
    ours = ("SGDHESS_FUSED", "PYTHONPATH", "TRITON_INTERPRET")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(ours)} | variables
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


@pytest.fixture
def checkout(tmp_path):
    """The sources alone, in a folder with a space in its name."""
    target = tmp_path / "the checkout"
    built = shutil.ignore_patterns("*.so", "build_report.json", "__pycache__")
    for folder in ("csrc", "kernels", "sgdhess_fused"):
        shutil.copytree(ROOT / folder, target / folder, symlinks=True, ignore=built)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, target)
    return target


@pytest.fixture
def python(tmp_path):
    """A new environment that borrows torch from this one, but not the package."""
    venv.create(tmp_path / "env")
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    for folder in site.getsitepackages():
        for entry in Path(folder).iterdir():
            if "sgdhess" not in entry.name and entry.suffix != ".pth":
                (packages / entry.name).symlink_to(entry)
    return tmp_path / "env" / "bin" / "python"


def install(python, *what, **settings):
    return run(
        python,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-cache-dir",
        *what,
        cwd=python.parent,
        **settings,
    )


@pytest.mark.slow
def test_sdist_to_wheel_without_nvcc(checkout, python, tmp_path):
    run(sys.executable, "-m", "build", cwd=checkout, SGDHESS_FUSED_REQUIRE_NATIVE="1", **NO_NVCC)
    with tarfile.open(next(checkout.glob("dist/*.tar.gz"))) as sdist:
        assert any(name.endswith("csrc/cuda/sweep.cu") for name in sdist.getnames())
    install(python, next(checkout.glob("dist/*.whl")))

    packages = next(tmp_path.glob("env/lib/*/site-packages"))
    shipped = {path.name for path in (packages / "sgdhess_fused" / "kernels").rglob("*.py")}
    assert shipped == {path.name for path in (ROOT / "kernels").rglob("*.py")}
    with zipfile.ZipFile(next(checkout.glob("dist/*.whl"))) as wheel:
        assert all(name.startswith("sgdhess_fused") for name in wheel.namelist())
    assert run(python, "-c", ONE_STEP, cwd=tmp_path).stdout.startswith(f"native 2.25 {packages}")
    assert next(checkout.glob("dist/*.whl")).name.startswith(f"sgdhess_fused-{__version__}-")
    # From the checkout Python imports the sources, which must find the installed extension.
    report = run(python, "-m", "sgdhess_fused", cwd=checkout).stdout
    assert "native ok" in " ".join(report.split())
    assert "nvcc was not found" in report


@pytest.mark.slow
@pytest.mark.thorough
def test_editable_with_an_nvcc_that_fails(checkout, python, tmp_path):
    (nvcc := tmp_path / "toolkit" / "bin" / "nvcc").parent.mkdir(parents=True)
    nvcc.write_text("#!/bin/sh\necho 'unsupported host compiler'; exit 1\n")
    nvcc.chmod(0o755)
    settings = NO_NVCC | {"CUDA_HOME": str(tmp_path / "toolkit")}
    install(python, "-e", checkout, **settings)
    assert run(python, "-c", ONE_STEP, cwd=tmp_path).stdout.startswith(f"native 2.25 {checkout}")
    assert (
        "unsupported host compiler"
        in (checkout / "sgdhess_fused" / "build_report.json").read_text()
    )

    strict = install(python, checkout, check=False, SGDHESS_FUSED_REQUIRE_NATIVE="1", **settings)
    assert strict.returncode
    assert "unsupported host compiler" in strict.stderr


@pytest.mark.slow
@pytest.mark.thorough
def test_a_git_url_without_a_compiler(checkout, python, tmp_path):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "sources"]):
        run("git", *command, cwd=checkout)
    install(python, f"git+{checkout.as_uri()}", **NO_COMPILER)
    done = run(python, "-c", ONE_STEP, cwd=tmp_path)
    assert done.stdout.startswith("foreach 2.25")
    assert "slower foreach" in done.stderr
    assert "no-such-compiler" in done.stderr


@pytest.fixture(scope="module")
def setup():
    spec = importlib.util.spec_from_file_location("sgdhess_setup", ROOT / "setup.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    ("requested", "supported", "codes"),
    [
        ("", "75 80 90 100 120", "sm_75 sm_80 sm_90 sm_100 sm_120 compute_80"),
        ("", "70 80 90", "sm_80 sm_90 compute_80"),
        ("8.6 9.0a;8.6+PTX", "86 90", "sm_86 sm_90a compute_86"),
        ("Hopper", "90", "sm_90 compute_90"),
        ("9.0+PTX", "80 90", "sm_90 compute_80"),
    ],
)
def test_torch_cuda_arch_list(setup, requested, supported, codes):
    flags = setup.architecture_flags(requested, set(supported.split()))
    assert [flag.rpartition("=")[2] for flag in flags] == codes.split()
    if not requested:  # the slow half of compiling is done once
        assert sum("arch=compute_80," in flag for flag in flags) == len(flags) - ("75" in supported)


@pytest.mark.parametrize("requested", ["7.0", "90", "sm_90"])
def test_an_architecture_that_nvcc_lacks(setup, requested):
    with pytest.raises(setup.BuildError, match=r"choose from 8\.0, 9\.0"):
        setup.architecture_flags(requested, {"80", "90"})


@pytest.mark.parametrize(("switch", "settings"), [("1", NO_COMPILER), ("cuda", {}), ("yes", {})])
def test_the_switch_makes_a_failed_build_fatal(setup, switch, settings, monkeypatch, tmp_path):
    for name, value in (NO_NVCC | settings | {setup.REQUIRE: switch}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(setup.BuildError):
        setup.build_best(tmp_path / "native.so", tmp_path)
