"""Builds csrc/cuda/ for the CPU under a sanitizer, and stands in for the extension's CUDA half."""

import ctypes
import os
import shlex
import struct
import subprocess
import sys
import tempfile
from array import array
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from cuda_toolkit import header_folder, run, unavailable

from sgdhess_fused.update.backends.fused import CHUNK, GROUP_RECORD, WIDTH, Field, Format
from sgdhess_fused.update.backends.native import STEP_RECORD
from sgdhess_fused.update.codes import block_count
from sgdhess_fused.update.plan import DeviceInputs
from sgdhess_fused.update.scalars import GlobalScalar, ParamScalar

HERE = Path(__file__).resolve().parent / "simulator"
SANITIZERS = {
    "address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O0"],
    "thread": ["-fsanitize=thread", "-O1"],
}
OPTIONS = {
    # Both would need to be told of the simulator's stacks.
    "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    "TSAN_OPTIONS": "halt_on_error=1",
}
PROBLEM, SCRATCH_BYTES, UPLOAD, SWEEP, DISPLACEMENTS, OFFSETS = range(6)
FORWARD, BACKWARD, SHUFFLED = range(3)
STORAGE = 7  # its word in the step's record


class Schedule(NamedTuple):
    warps_backward: bool = False
    blocks: int = FORWARD


class Launch(NamedTuple):
    device: int
    stream: int
    blocks: int


class Fault(Exception):
    """The simulator died. The message is its report."""


class Builder:
    def __init__(self, sanitizer, folder):
        if sys.platform != "linux":
            unavailable("the simulator runs on Linux only")
        self.compiler = [
            *shlex.split(os.environ.get("CXX") or "c++"),
            *("-std=c++17", "-g1", "-ffp-contract=off", "-pthread"),
            "-Dalways_inline=",  # forced inlining only slows the build
            *(f"-I{HERE}", "-isystem", header_folder()),
        ]
        self.flags = SANITIZERS[sanitizer]
        self.objects = [folder / "device.o", folder / "server.o"]
        run(*self.compiler, "-O2", "-c", HERE / "device.cpp", "-o", self.objects[0])
        sources = f"-I{HERE.parents[2] / 'csrc'}"
        run(*self.compiler, *self.flags, sources, "-c", HERE / "server.cpp", "-o", self.objects[1])

    def build(self, sources, folder):
        target = folder / "simulator"
        source = sources / "cuda/sweep.cu"
        run(*self.compiler, *self.flags, *self.objects, "-xc++", source, "-o", target)
        return target


class Simulator:
    """Has the methods of the extension module. Addresses are those of CPU tensors."""

    def __init__(self, executable):
        self.schedule = Schedule()
        self.launches = []
        # The first tensor poses as the end of one that is longer by this many chunks.
        self.phantom_chunks = 0
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [executable],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=os.environ | OPTIONS,
        )
        self._scratch_bytes = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()
        self._errors.close()

    def _send(self, *values):
        for value in values:
            data = struct.pack("q", value) if isinstance(value, int) else bytes(value)
            self._process.stdin.write(struct.pack("q", len(data)) + data)
        self._process.stdin.flush()

    def _receive(self):
        header = self._process.stdout.read(8)
        if not header:
            status = self._process.wait()
            self._errors.seek(0)
            raise Fault(f"exit status {status}\n{self._errors.read().decode()}")
        return self._process.stdout.read(*struct.unpack("q", header))

    def why_cuda_unavailable(self, device):
        self._send(PROBLEM, device)
        return self._receive().decode()

    def cuda_scratch_bytes(self, records):
        records = array("q", records)
        records[Field.NUMEL] += self.phantom_chunks * CHUNK
        self._send(SCRATCH_BYTES, records)
        return array("q", self._receive())[0]

    def allocate(self, size, dtype, device):
        """Stands in for the runner's torch.zeros, to learn how large the scratch memory is."""
        scratch = torch.zeros(size, dtype=dtype)
        self._scratch_bytes[scratch.data_ptr()] = scratch.nbytes
        return scratch

    def sweep_cuda(self, steps, groups, records, unchecked, *where):
        if unchecked:
            *arguments, snapshot, grads, hvps = unchecked
            if self.snapshot(*arguments) != snapshot:
                return False
            records = array("q", records)
            for start, field in product(range(0, len(records), WIDTH), (Field.GRAD, Field.HVP)):
                operand = (grads if field is Field.GRAD else hvps)[records[start + Field.POSITION]]
                has_address = operand is not None and records[start + Field.NUMEL]
                records[start + field] = operand.data_ptr() if has_address else 0
        for start in range(0, len(steps), STEP_RECORD.size):
            self._sweep(steps[start : start + STEP_RECORD.size], groups, records, *where)
        return True

    def _sweep(self, step, groups, records, scratch, device, stream):
        step, groups, records = (array("q", bytes(words)) for words in (step, groups, records))
        scratches = array("q", [scratch])
        pointers = [*_pointers(step, groups, records), (scratches, 0, self._scratch_bytes[scratch])]
        if self.phantom_chunks:
            ctypes.c_uint32.from_address(scratch).value = self.phantom_chunks  # their tickets
        regions = self._upload(pointers)
        if self.phantom_chunks:
            _lengthen_first(step, records, self.phantom_chunks * CHUNK)
        self._run(SWEEP, regions, step, groups, records, scratches, device, stream)

    def displacements_cuda(self, records, factor, is_f64, storage, device, stream):
        records, factors = array("q", records), array("q", [factor])
        pointers = [(factors, 0, 8)]
        for start in range(0, len(records), 7):
            numel, real = records[start + 6], 8 if is_f64 else 4
            state = numel * _state_size(storage, real)
            sizes = [numel * real, state, state, _scale_bytes(numel) - 1, 8, 8]
            pointers += [(records, at, n) for at, n in enumerate(sizes, start) if records[at]]
        regions = self._upload(pointers)
        flags = int(is_f64), storage
        self._run(DISPLACEMENTS, regions, records, factors, *flags, device, stream)

    def offsets_cuda(self, records, sums, sign, format, storage, device, stream):
        records, sums = array("q", records), array("q", [sums])
        pointers = [(sums, 0, 4 * len(records) // 7)] if sums[0] else []
        weight = list(Format)[format].value[0].itemsize
        state = _state_size(storage, weight)
        for start in range(0, len(records), 7):
            sizes = [records[start + 6] * size for size in (weight, weight, state, state)]
            sizes += [_scale_bytes(records[start + 6]) - 1, 8 * len(ParamScalar)]
            pointers += [(records, at, n) for at, n in enumerate(sizes, start) if records[at]]
        regions = self._upload(pointers)
        self._run(OFFSETS, regions, records, sums, sign, format, storage, device, stream)

    def _upload(self, pointers):
        """Points the words at the simulator's copies."""
        regions = {words[at]: size for words, at, size in pointers}
        self._send(UPLOAD, array("q", [address % 16 for address in regions]))
        self._send(*(ctypes.string_at(*region) for region in regions.items()))
        copies = dict(zip(regions, array("q", self._receive()), strict=True))
        for words, at, _ in pointers:
            words[at] = copies[words[at]]
        return regions

    def _run(self, request, regions, *arguments):
        self._send(request, array("q", [*self.schedule, self.phantom_chunks]), *arguments)
        self.launches += map(Launch._make, struct.iter_unpack("3q", self._receive()))
        error = self._receive().decode()
        for address, size in regions.items():
            ctypes.memmove(address, self._receive(), size)
        if error:
            raise RuntimeError(error)


def _state_size(storage, weight):
    return (max(weight, 4), 2, 1)[storage]


def _scale_bytes(numel):
    """A direction's scales may start at the second byte, and so have one less."""
    return 3 * block_count(numel)


def _element_sizes(step, records, start):
    weight, operand = (
        dtype.itemsize for dtype in list(Format)[records[start + Field.FORMAT]].value
    )
    state = _state_size(step[STORAGE], weight)
    return {
        Field.WEIGHT: weight,
        Field.GRAD: operand,
        Field.HVP: operand,
        Field.MOMENTUM: state,
        Field.SECOND: state,
        Field.COMPENSATION: weight,
        Field.TREND: state,
    }


def _pointers(step, groups, records):
    """(words, index, bytes pointed to) for each address that a kernel may follow."""
    yield step, 0, 8 * (len(GlobalScalar) + len(ParamScalar) * len(records) // WIDTH)
    yield step, 1, 8 * len(DeviceInputs._fields)
    group_width = GROUP_RECORD.size // 8
    for end in range(group_width, len(groups) + 1, group_width):
        if groups[end - 1]:
            yield groups, end - 2, groups[end - 1]
    for start in range(0, len(records), WIDTH):
        for field, size in _element_sizes(step, records, start).items():
            if records[start + field]:
                yield records, start + field, size * records[start + Field.NUMEL]
        if records[start + Field.BLOCK_SCALES]:
            yield records, start + Field.BLOCK_SCALES, _scale_bytes(records[start + Field.NUMEL])


def _lengthen_first(step, records, elements):
    records[Field.NUMEL] += elements
    for field, size in _element_sizes(step, records, 0).items():
        if records[field]:
            records[field] -= size * elements
