"""Making any one function of the package fail, as it is entered, in the middle of a real fit."""

import inspect
import sys
from contextlib import contextmanager
from pathlib import Path

import lightning_nnlab

PACKAGE = str(Path(lightning_nnlab.__file__).parent)


class Injected(Exception):
    pass


def _place(frame):
    code = frame.f_code
    # A generator that is resumed is "called" again, perhaps only to be closed. What it calls is covered.
    if code.co_filename.startswith(PACKAGE) and not code.co_flags & inspect.CO_GENERATOR:
        return f"{Path(code.co_filename).stem}.{getattr(code, 'co_qualname', code.co_name)}"
    return None


@contextmanager
def _profiling(on_call):
    sys.setprofile(lambda frame, event, _: event == "call" and (place := _place(frame)) and on_call(place))
    try:
        yield
    finally:
        sys.setprofile(None)


@contextmanager
def counting():
    """A dict that holds how often each function was entered."""
    counts = {}
    with _profiling(lambda place: counts.update({place: counts.get(place, 0) + 1})):
        yield counts


@contextmanager
def failing(target, call):
    """The `call`-th entry to `target` raises, counted from 1."""
    seen = []

    def on_call(place):
        if place == target:
            seen.append(place)
            if len(seen) == call:
                raise Injected(place)

    with _profiling(on_call):
        yield seen
