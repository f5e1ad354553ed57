"""Runs a script with Triton's compiler, which one process cannot have beside its
interpreter."""

import json
import os
import subprocess
import sys


def run_compiled(script, *arguments, **environment):
    """The script's lines of JSON."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, script, *arguments]
    environment = inherited | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]
