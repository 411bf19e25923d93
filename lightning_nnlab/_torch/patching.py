"""Wrapping one method of one object for a while. Several users may wrap it, and leave in any order."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

Wrapper = Callable[..., Any]
"""Called as `wrapper(method, *args, **kwargs)`."""


class Patch:
    """What stands in the object's own attributes. Compiled code traces `__call__`, so it must stay this plain."""

    __wrapped__: Callable[..., Any]
    replaced: bool
    """Whether the object had the method as an attribute of its own, and not just from its class."""

    def __init__(self) -> None:
        self.wrappers: list[Wrapper] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.__wrapped__
        for wrapper in self.wrappers[::-1]:  # the first to come is the first to run
            call = partial(wrapper, call)
        return call(*args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy of the object gets its own method."""
        return partial, (self.__wrapped__,)


# For as long as someone keeps what `patched` gave them: compiled code is traced again if the object changes.
_PATCHES: "WeakValueDictionary[tuple[int, str], Patch]" = WeakValueDictionary()


@contextmanager
def patched(owner: object, name: str, wrapper: Wrapper) -> Iterator[Patch]:
    own, patch = vars(owner), _PATCHES.setdefault((id(owner), name), Patch())
    if not patch.wrappers:
        # Each lookup makes a new bound method, and torch 2.9 traces again when the one that it saw is freed.
        if getattr(patch, "__wrapped__", None) != getattr(owner, name):
            patch.__wrapped__ = getattr(owner, name)
        patch.replaced, own[name] = name in own, patch
    patch.wrappers.append(wrapper)
    try:
        yield patch
    finally:
        patch.wrappers.remove(wrapper)
        if not patch.wrappers and own.get(name) is not patch:
            del _PATCHES[id(owner), name]  # other code has wrapped it since, and it now only passes calls on
        elif not patch.wrappers and patch.replaced:
            own[name] = patch.__wrapped__
        elif not patch.wrappers:
            del own[name]


@contextmanager
def patched_by_class(owner: Any, name: str, wrapper: Wrapper) -> Iterator[None]:
    """For an object whose attributes are its `state_dict`, such as a scheduler. It gets a subclass of its own."""
    kind = type(owner)
    if not isinstance(wrappers := vars(kind).get(f"{name}_wrappers"), list):
        wrappers = []

        def method(this: Any, *args: Any, **kwargs: Any) -> Any:
            call = partial(getattr(kind, name), this)
            for outer in wrappers[::-1] if this is owner else ():
                call = partial(outer, call)
            return call(*args, **kwargs)

        owner.__class__ = type(kind.__name__, (kind,), {name: method, f"{name}_wrappers": wrappers})
    wrappers.append(wrapper)
    try:
        yield
    finally:
        wrappers.remove(wrapper)
        if not wrappers:
            owner.__class__ = type(owner).__base__
