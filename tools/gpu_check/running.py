"""Runs stages one after another, each in a process of its own and within a time limit."""

import contextlib
import enum
import importlib.util
import json
import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

BENCHMARK_FILE = "benchmarks.json"
GRACE_SECONDS = 8  # for an interrupted pytest to save what it has measured
NOTED_LINES = re.compile(
    r"^(?:(?:FAILED|ERROR|SKIPPED) .*|=+ \w+ SUMMARY.*|\d+ \w+.* in \d.*)", re.M
)
ALL_SKIPPED = re.compile(r"^\d+ skipped.* in \d", re.M)  # pytest counts failures and passes first
MOST_NOTES = 30
OVERRUN = 2  # a stage may take this many times its expected time


class Status(str, enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float  # how long it is expected to take
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    packages: tuple[str, ...] = ()  # it cannot run without these
    after: str | None = None  # a stage that must have passed
    obstacle: str | None = None  # why it cannot run on this machine
    refusal: str | None = None  # output by which its tool says that it cannot


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    seconds: float = 0
    notes: list[str] = field(default_factory=list)
    benchmarks: list[dict[str, Any]] = field(default_factory=list)  # as pytest-benchmark has them


def run_stages(
    stages: Sequence[Stage], folder: Path, log: Path, deadline: float
) -> Iterator[Result]:
    log.write_text("", encoding="utf-8")
    # A shell's background job ignores SIGINT, and the stages would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    passed: set[str | None] = {None}
    for index, stage in enumerate(stages):
        left = deadline - time.monotonic()
        if reason := _obstacle(stage, passed, left):
            yield Result(stage.name, Status.NOT_RUN, notes=[reason])
            continue
        # Stages come in order of importance, so none is cut short for a later one's sake.
        # Time to spare stretches every limit alike.
        needed = sum(other.seconds for other in stages[index:] if not other.obstacle)
        limit = min(left, OVERRUN * stage.seconds * max(1, left / needed))
        result = _run(stage, folder, log, limit)
        if result.status is Status.PASSED:
            passed.add(stage.name)
        yield result


def _obstacle(stage: Stage, passed: set[str | None], left: float) -> str | None:
    missing = [p for p in stage.packages if not importlib.util.find_spec(p.replace("-", "_"))]
    if missing:
        return f"pip install {' '.join(missing)}"
    if stage.obstacle:
        return stage.obstacle
    if stage.after not in passed:
        return f"it needs the {stage.after} stage to pass"
    if left < stage.seconds:
        return (
            f"it needs about {stage.seconds:.0f} s. Raise --minutes, or run --stages {stage.name}"
        )
    return None


def _run(stage: Stage, folder: Path, log: Path, limit: float) -> Result:
    start = time.monotonic()
    with log.open("a+", encoding="utf-8", errors="replace") as file:
        print(f"\n### {stage.name}: {shlex.join(stage.command)}", file=file, flush=True)
        output_start = file.tell()
        try:
            process = subprocess.Popen(
                stage.command,
                cwd=folder,
                env=os.environ | {"PYTHONUNBUFFERED": "1"} | stage.environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that its children can be stopped with it
            )
        except OSError as error:
            return Result(stage.name, Status.FAILED, notes=[str(error)])
        status = _wait(process, limit)
        file.seek(output_start)
        output = file.read()

    notes = NOTED_LINES.findall(output)[-MOST_NOTES:]
    if status is Status.TIMED_OUT:
        notes.append(f"Stopped after {limit:.0f} s. Raise --minutes, or choose fewer --stages.")
    elif status is Status.PASSED and ALL_SKIPPED.search(output):
        status = Status.NOT_RUN
    elif status is Status.FAILED and stage.refusal and stage.refusal in output:
        status, notes = Status.NOT_RUN, [stage.refusal]
    elif status is Status.FAILED and not any(n.startswith(("FAILED", "ERROR")) for n in notes):
        notes = output.splitlines()[-MOST_NOTES:]
    return Result(stage.name, status, time.monotonic() - start, notes, _take_benchmarks(folder))


def _wait(process: subprocess.Popen[bytes], limit: float) -> Status:
    try:
        return Status.FAILED if process.wait(limit) else Status.PASSED
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return Status.TIMED_OUT
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _take_benchmarks(folder: Path) -> list[dict[str, Any]]:
    path = folder / BENCHMARK_FILE
    try:
        benchmarks = json.loads(path.read_text(encoding="utf-8-sig"))["benchmarks"]
    except (FileNotFoundError, json.JSONDecodeError):  # not a benchmark, or it died before saving
        benchmarks = []
    path.unlink(missing_ok=True)
    kept = ("median", "min", "max", "iqr", "rounds")
    return [
        dict(
            name=b["name"], extra_info=b["extra_info"], stats={key: b["stats"][key] for key in kept}
        )
        for b in benchmarks
    ]
