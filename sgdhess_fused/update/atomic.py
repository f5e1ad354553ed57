"""Makes a step all or nothing.

Whatever can fail comes first, and is undone if it does. What remains is a list of writes, each of
which may be repeated. Once that list exists it is carried out to its end, and only then does an
interrupt go on to the caller.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from itertools import starmap
from typing import Any

Write = Callable[[], object]
# Those that stop a job, or warn it that it will be stopped.
SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]


def carry_out(writes: list[Write]) -> None:
    while writes:
        writes[0]()
        del writes[0]


def finish(writes: list[Write]) -> None:
    """Carry out what an exception left over, even if Ctrl-C is pressed again."""
    while writes:
        with contextlib.suppress(KeyboardInterrupt):
            carry_out(writes)


def call_once(done: dict[Any, Any], key: object, function: Callable[..., Any], *args: Any) -> None:
    """Call `function` unless `done` has `key`, and note it there.

    No bytecode runs between the return and the note, so no interrupt can part them.
    """
    if key not in done:
        done.update(zip([key], starmap(function, [args]), strict=True))


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Put off signal handlers, around Python code that can be neither repeated nor left out."""
    is_main = threading.current_thread() is threading.main_thread()  # handlers run on no other
    handlers = {n: h for n in SIGNALS if is_main and callable(h := signal.getsignal(n))}
    arrived = []
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: arrived.append((number, frame)))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in arrived:
            handlers[number](number, frame)
