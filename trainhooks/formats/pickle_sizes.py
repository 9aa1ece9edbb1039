"""Check the sizes in a pickle before Python's unpickler allocates memory for them."""

import io
import pickletools
import re


def _opcodes(argument_bytes: int) -> bytes:
    codes = [
        op.code
        for op in pickletools.opcodes
        if (op.arg.n if op.arg else 0) == argument_bytes and op.name not in ("LONG_BINPUT", "STOP")
    ]
    return b"[%s].{%d}" % (re.escape("".join(codes).encode("latin-1")), argument_bytes)


# pickletools is slower than unpickling itself, so this skips the operations of a fixed size, which are nearly all.
# The limit bounds the memory that one match takes.
_FIXED_SIZE = re.compile(b"(?:%s){0,4096}" % b"|".join(map(_opcodes, (0, 1, 2, 4, 8))), re.DOTALL)


def check(pickled: bytes) -> None:
    """Raise `ValueError` for a length or a memo index that a pickle of this size cannot have.

    The unpickler makes room for every index below the one that it is given, so five damaged bytes can cost 64 GiB.
    """
    stream = io.BytesIO(pickled)
    while skipped := _FIXED_SIZE.match(pickled, stream.tell()):
        stream.seek(skipped.end())
        op, argument, _ = next(pickletools.genops(stream))
        if op.name == "STOP":
            return
        if op.name.endswith("PUT") and int(argument or 0) > len(pickled):
            raise ValueError(f"memo index {argument} is out of range")
