"""Runs csrc/CMakeLists.txt to build the extension. docs/install.md lists the switches.

The extension is optional. If the CUDA kernels fail to build, it is built without them, and if it
fails altogether, the package is installed without it. build_report.json records the cause.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path(__file__).resolve().parent / "csrc"
REPORT = "build_report.json"
REQUIRE = "SGDHESS_FUSED_REQUIRE_NATIVE"
DEFAULT_ARCHITECTURES = ["7.5", "8.0", "9.0", "10.0", "12.0"]
NAMED_ARCHITECTURES = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


class BuildError(RuntimeError):
    """A build tool is missing or has failed."""


def run(command: list[str]) -> str:
    """Returns the command's output, or raises a BuildError that quotes the end of it."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from error
    output = done.stdout + done.stderr
    if done.returncode:
        raise BuildError(f"{Path(command[0]).name} failed:\n{output[-3000:]}")
    return output


def architecture_flags(requested: str, supported: set[str]) -> list[str]:
    """Returns nvcc's flags for a TORCH_CUDA_ARCH_LIST. `supported` holds numbers such as "90"."""
    entries = requested.replace(";", " ").split()
    if not entries:
        entries = [a for a in DEFAULT_ARCHITECTURES if a.replace(".", "") in supported]
        entries[-1] += "+PTX"
    flags = []
    for entry in ";".join(NAMED_ARCHITECTURES.get(e, e) for e in entries).split(";"):
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
        if not match or match[1] + match[2] not in supported or int(match[1]) < 7:
            known = ", ".join(
                f"{s[:-1]}.{s[-1]}" for s in sorted(supported, key=int) if int(s) >= 70
            )
            raise BuildError(f"TORCH_CUDA_ARCH_LIST has {entry!r}; choose from {known}")
        number = "".join(match.group(1, 2, 3))
        # The kernels use nothing newer than 8.0, so later GPUs share its PTX, which saves time.
        shares_ptx = int(match[1]) >= 8 and not match[3] and "80" in supported
        ptx = f"compute_{80 if shares_ptx else number}"
        flags.append(f"-gencode=arch={ptx},code=sm_{number}")
        if match[4]:
            flags.append(f"-gencode=arch={ptx},code={ptx}")
    return list(dict.fromkeys(flags))


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return shutil.which("nvcc", path=os.path.join(home, "bin") if home else None)


def find_in_package(package: str, path: str) -> Path | None:
    """Returns `path` inside an installed package, without importing that package."""
    spec = importlib.util.find_spec(package)
    found = spec and spec.origin and Path(spec.origin).parent / path
    return found if found and found.exists() else None


def find_tool(name: str) -> str:
    """Also looks beside Python, where pip puts the program if the environment is not activated."""
    found = shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable))
    if not found:
        raise BuildError(f"{name} was not found; run `pip install {name}`")
    return found


def configure(folder: Path, nvcc: str | None) -> None:
    """Runs CMake's configure step, for a build with CUDA kernels if `nvcc` is given."""
    pybind11 = find_in_package("pybind11", "share/cmake/pybind11")
    # Both packages ship DLPack's own header. Without build isolation, torch's copy is at hand.
    dlpack = find_in_package("tvm_ffi", "include/dlpack/dlpack.h") or find_in_package(
        "torch", "include/ATen/dlpack.h"
    )
    if not (pybind11 and dlpack):
        raise BuildError("headers are missing; run `pip install pybind11 apache-tvm-ffi`")
    settings = {
        "CMAKE_BUILD_TYPE": "",
        "CMAKE_MAKE_PROGRAM": find_tool("ninja"),
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11,
        "DLPACK_INCLUDE_DIR": dlpack.parent,
    }
    if nvcc:
        supported = set(re.findall(r"compute_(\d+)", run([nvcc, "--list-gpu-arch"])))
        flags = architecture_flags(os.environ.get("TORCH_CUDA_ARCH_LIST", ""), supported)
        settings |= {"CMAKE_CUDA_COMPILER": nvcc, "CUDA_GENCODE_FLAGS": ";".join(flags)}
    # The cache would keep an earlier build's compilers and flags. Object files are still reused.
    (folder / "CMakeCache.txt").unlink(missing_ok=True)
    options = [f"-D{name}={value}" for name, value in settings.items()]
    run([find_tool("cmake"), "-GNinja", f"-S{SOURCES}", f"-B{folder}", *options])


def compile_extension(target: Path, folder: Path, nvcc: str | None) -> dict[str, object]:
    """Builds the extension in `folder`, copies it to `target` and returns CMake's report."""
    configure(folder, nvcc)
    jobs = ["--parallel", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
    print(run([find_tool("cmake"), "--build", str(folder), *jobs]))
    shutil.copy(folder / "_native.so", target)
    return json.loads((folder / REPORT).read_text(encoding="utf-8"))


def build_best(target: Path, folder: Path) -> dict[str, object]:
    """Builds as much as this machine can, and reports what is missing and why."""
    required = os.environ.get(REQUIRE) or "0"
    if required not in ("0", "1", "cuda"):
        raise BuildError(f"{REQUIRE} is {required!r}; set it to 0, 1 or cuda")
    nvcc = find_nvcc()
    try:
        if os.environ.get("SGDHESS_FUSED_CUDA") == "0":
            no_cuda = "SGDHESS_FUSED_CUDA=0 was set"
        elif nvcc is None:
            no_cuda = "nvcc was not found (CUDA_HOME, then PATH)"
        else:
            return compile_extension(target, folder, nvcc)
        if required == "cuda":
            raise BuildError(f"{REQUIRE}=cuda, but {no_cuda}")
    except BuildError as error:
        if required != "0":
            raise
        no_cuda = str(error)
    print(f"warning: building sgdhess_fused without CUDA kernels: {no_cuda}", file=sys.stderr)
    try:
        return compile_extension(target, folder, None) | {"no_cuda": no_cuda}
    except BuildError as error:
        if required != "0":
            raise
        print(
            f"warning: sgdhess_fused will use its slower foreach backend: {error}", file=sys.stderr
        )
        return {"no_extension": str(error)}


class BuildNative(build_ext):
    def build_extensions(self) -> None:
        target = Path(self.get_ext_fullpath(self.extensions[0].name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # A failed build must not ship an earlier build's module.
        report = build_best(target, Path(self.build_temp).resolve())
        # pip hides a build's warnings, so the package repeats them from this file when they matter.
        target.with_name(REPORT).write_text(json.dumps(report, indent=1), encoding="utf-8")

    def copy_extensions_to_source(self) -> None:
        built = Path(self.build_lib, self.get_ext_filename(self.extensions[0].name))
        for path in (built, built.with_name(REPORT)):
            in_source = Path("sgdhess_fused", path.name)
            in_source.unlink(missing_ok=True)
            if path.exists():
                shutil.copy(path, in_source)


if __name__ == "__main__":
    # kernels/ ships as sgdhess_fused.kernels: at the top level it would shadow Hugging Face's.
    kernels = [f"sgdhess_fused.{name}" for name in find_namespace_packages(include=["kernels*"])]
    packages = {*find_namespace_packages(include=["sgdhess_fused*"]), *kernels}
    setup(
        packages=sorted(name for name in packages if "__pycache__" not in name),
        package_dir={"sgdhess_fused.kernels": "kernels"},
        package_data={"sgdhess_fused": ["py.typed"]},
        ext_modules=[Extension("sgdhess_fused._native", sources=[], optional=True)],
        cmdclass={"build_ext": BuildNative},
    )
