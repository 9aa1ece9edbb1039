"""Replace an attribute of another library's object for a while."""

import contextlib
from collections.abc import Iterator

_INHERITED = object()


@contextlib.contextmanager
def replaced(holder: object, name: str, value: object) -> Iterator[None]:
    getattr(holder, name)  # A version of the library without this attribute must fail, and not ignore the replacement.
    before = vars(holder).get(name, _INHERITED)
    setattr(holder, name, value)
    try:
        yield
    finally:
        if before is _INHERITED:
            delattr(holder, name)
        else:
            setattr(holder, name, before)
