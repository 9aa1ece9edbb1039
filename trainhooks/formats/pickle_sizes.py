"""Check the sizes in a pickle before Python's unpickler allocates memory for them."""

import functools
import io
import pickletools
import re

_LOOKED_AT = ("LONG_BINPUT", "STOP", "FRAME", "EXT1", "EXT2", "EXT4")
_SHORT_TEXT = 64


def _opcodes(argument_bytes: int) -> bytes:
    codes = [
        op.code
        for op in pickletools.opcodes
        if (op.arg.n if op.arg else 0) == argument_bytes and op.name not in _LOOKED_AT
    ]
    return b"[%s].{%d}" % (re.escape("".join(codes).encode("latin-1")), argument_bytes)


@functools.cache
def _harmless(blocks: int) -> re.Pattern[bytes]:
    """pickletools is slower than unpickling itself, so this skips nearly all operations.

    Those are the ones of a fixed size, short strings, and memo indices within ``blocks`` times 65,536.
    """
    texts = b"|".join(b"\\x%02x\0\0\0.{%d}" % (size, size) for size in range(_SHORT_TEXT))
    indices = b"r..[\0-\\x%02x]\0" % (blocks - 1)
    # The limit bounds the memory that one match takes.
    operations = b"|".join([*map(_opcodes, (0, 1, 2, 4, 8)), indices, b"X(?:%s)" % texts])
    return re.compile(b"(?:%s){0,4096}" % operations, re.DOTALL)


def check(pickled: bytes) -> None:
    """Raise `ValueError` for a length or a memo index that a pickle of this size cannot have.

    The unpickler makes room for every index below the one that it is given, so five damaged bytes can cost 64 GiB.
    An extension code is refused too: the unpickler may answer one from a cache, without asking ``find_class``.
    So is an operation that crosses a frame's end, after which the unpickler would read other operations than these.
    """
    stream, harmless = io.BytesIO(pickled), _harmless(min(len(pickled) >> 16, 256) or 1)
    frame_end = 0
    while skipped := harmless.match(pickled, stream.tell(), frame_end if stream.tell() < frame_end else len(pickled)):
        start = stream.seek(skipped.end())
        op, argument, _ = next(pickletools.genops(stream))
        if start < frame_end and (stream.tell() > frame_end or op.name == "FRAME"):
            raise ValueError("an operation crosses the end of its frame")
        if op.name == "FRAME":
            frame_end = min(stream.tell() + int(argument or 0), len(pickled))
        if op.name == "STOP":
            return
        if op.name.startswith("EXT"):
            raise ValueError(f"extension code {argument} is not allowed")
        if op.name.endswith("PUT") and int(argument or 0) > len(pickled):
            raise ValueError(f"memo index {argument} is out of range")
