"""Takes steps through Triton's compiler and its C launcher, down to recording_driver.c.

The argument is a folder to build in. Each step prints what reached the driver, as JSON.
"""

import contextlib
import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
import triton

from sgdhess_fused import SGDHess
from sgdhess_fused.update.backends import triton as backend
from sgdhess_fused.update.backends import triton_launch

STREAM = 0x5EED0
CALLBACK = ctypes.CFUNCTYPE(
    None,
    *(ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint),
    *(ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)),
)


def load_driver(folder):
    source = Path(__file__).with_name("recording_driver.c")
    nvidia = Path(triton.__file__).parent / "backends" / "nvidia"
    callers = "".join((nvidia / name).read_text() for name in ("driver.c", "driver.py"))
    names = {
        name + suffix for name in re.findall(r"\bcu[A-Z]\w+", callers) for suffix in ("", "_v2")
    }
    rest = folder / "rest.c"
    rest.write_text("".join(f"__attribute__((weak)) int {n}() {{ return 0; }}\n" for n in names))
    library = folder / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, rest, "-o", library], check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    return ctypes.CDLL(str(library))


def pretend_gpu():
    """CPU tensors then take the path of a GPU's."""
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    torch.cuda.device = lambda device: contextlib.nullcontext()
    backend.why_unavailable = lambda device: None
    backend._current_stream = lambda device: (STREAM, False)


def main(folder):
    driver, launches = load_driver(folder), []

    @CALLBACK
    def record(name, programs, threads, stream, arguments):
        def read(kind, indices):
            return [kind.from_address(arguments[i]).value for i in indices]

        launch = dict(name=name.decode(), programs=programs, threads=threads, stream=stream)
        launch["loaded"] = ctypes.c_int.in_dll(driver, "modules_loaded").value
        if name == b"upload":
            count = triton_launch.SIZES.page_words
            [table], [start] = read(ctypes.c_int64, [0]), read(ctypes.c_int32, [1])
            page = (ctypes.c_int64 * count).from_address(table + 8 * start)
            page[:] = read(ctypes.c_int64, range(2, 2 + count))
        else:
            launch["arguments"] = read(ctypes.c_int64, range(4)) + read(ctypes.c_int32, range(4, 8))
        launches.append(launch)

    ctypes.c_void_p.in_dll(driver, "on_launch").value = ctypes.cast(record, ctypes.c_void_p).value
    pretend_gpu()
    swept = {}
    sweep = backend.Runner.sweep

    def note_sweep(runner, which, step, inputs):
        sweep(runner, which, step, inputs)
        workspace, layout = runner._workspace, runner._layout
        buffers = workspace.table, runner.plan.scalars.values, inputs, workspace.chunk_sums
        swept["arguments"] = [*(b.data_ptr() for b in buffers), layout.columns_at, layout.height]
        swept["table_arrived"] = workspace.table.tolist() == list(layout.words(step))

    backend.Runner.sweep = note_sweep

    def step():
        optimizer.step(hvps=[None] * len(params))
        print(json.dumps(swept | {"launches": launches}))
        launches.clear()

    params = [torch.zeros(40_000), *(torch.zeros(5) for _ in range(39)), torch.zeros(1).bfloat16()]
    for param in params:
        param.requires_grad_().grad = torch.ones_like(param)
    optimizer = SGDHess(params, maximize=True, max_norm=1.0, backend="triton")
    step()
    step()
    optimizer.param_groups[0].update(lr=1.0, momentum=0.5, weight_decay=16.0, max_norm=3.0)
    step()
    params[0].grad = None
    step()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
