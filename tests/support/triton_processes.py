"""Runs a script with Triton's compiler, which one process cannot have beside its
interpreter."""

import json
import os
import re
import subprocess
import sys
import tempfile


def run_compiled(script, *arguments, **environment):
    """The script's lines of JSON."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, script, *arguments]
    environment = inherited | {name: str(value) for name, value in environment.items()}
    folders = environment.get("PYTHONPATH"), os.path.dirname(__file__)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def nvidia_resources(compiled):
    """For such a script: a kernel's registers, and the bytes that it spills."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return dict(
        registers=int(re.search(r"REG:(\d+)", usage)[1]),
        spilled=sum(map(int, re.search(r"STACK:(\d+).*LOCAL:(\d+)", usage).groups())),
    )
