"""Starts the processes of a distributed test, on the CPU and on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment():
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    return {"GLOO_SOCKET_IFNAME": "lo", **os.environ, **ON_CPU, "PYTHONPATH": paths}


def python(*arguments):
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with subprocess.Popen([sys.executable, *arguments], env=environment(), **pipes) as process:
        try:
            output, _ = process.communicate(timeout=300)
        finally:
            process.terminate()  # unlike a kill, this lets torchrun end its workers
    assert process.returncode == 0, output[-6000:]


def launcher():
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", *address]


def torchrun(*arguments):
    python(*launcher(), *arguments)
