"""The card, and the versions of all that a result depends on."""

import datetime
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch

LIBRARIES = ("triton", "transformers", "accelerate", "lightning")


@dataclass(frozen=True)
class Machine:
    gpu: str | None  # None in a rehearsal
    gpu_count: int
    gpu_gib: float
    architecture: str | None  # as in TORCH_CUDA_ARCH_LIST; None unless the card is NVIDIA's
    date: str
    versions: dict[str, str | None]


def cuda_tool(name: str) -> str | None:
    """Looks where setup.py looks for nvcc."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return shutil.which(name, path=os.path.join(home, "bin") if home else None)


def _ask(pattern: str, *command: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    match = re.search(pattern, done.stdout)
    return match[1] if match else None


def _installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def describe(checkout: Path, use_gpu: bool) -> Machine:
    date = datetime.date.today().isoformat()
    versions = {
        "commit": _ask(r"(\S+)", "git", "-C", str(checkout), "describe", "--always", "--dirty"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{name: _installed(name) for name in LIBRARIES},
        "nvcc": _ask(r", V(\S+)", cuda_tool("nvcc") or "nvcc", "--version"),
        "driver": _ask(
            r"(\S+)", "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
        ),
    }
    if not (use_gpu and torch.cuda.is_available()):
        return Machine(None, 0, 0, None, date, versions)
    cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    architectures = ";".join(sorted({f"{card.major}.{card.minor}" for card in cards}))
    return Machine(
        gpu=cards[0].name,
        gpu_count=len(cards),
        gpu_gib=round(cards[0].total_memory / 2**30, 1),
        architecture=None if torch.version.hip else architectures,
        date=date,
        versions=versions,
    )
