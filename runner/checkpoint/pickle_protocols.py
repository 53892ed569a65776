"""Translating checkpoints of pickle protocols 3 to 5 for torch's weights-only loader.

That loader reads only the opcodes of protocol 2. The newer ones are shorter spellings of the same
things, so they are translated one by one. Nothing is unpickled here: torch still decides what may
be built.
"""

import io
import pickle
import pickletools
import struct
import zipfile
from pathlib import Path
from typing import BinaryIO

#: A file from before torch 1.6 starts with this many pickles, and the tensors' bytes follow.
_PICKLES_IN_OLD_FILE = 5
_FIRST_TEXT_INDEX = 2**31
_TEXT = ("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8")
_BYTES = ("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8")
#: Sets become lists and tuples. That is harmless, since sets never hold weights.
_REPLACED = {
    "PROTO": pickle.PROTO + b"\x02",
    "EMPTY_SET": pickle.EMPTY_LIST,
    "ADDITEMS": pickle.APPENDS,
    "FROZENSET": pickle.TUPLE,
}


def convert_to_protocol_2(path: Path, is_zip: bool) -> BinaryIO | None:
    """Return an in-memory copy of a checkpoint in pickle protocol 2, or None if it is not newer."""
    copy = io.BytesIO()
    if is_zip:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                del entry.CRC  # so that zipfile does not compare it: torch may have written 0
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            contents = archive.read(name)
            if not _is_newer(contents):
                return None
            with zipfile.ZipFile(copy, "w") as new:
                for each in archive.namelist():
                    data = _translate(contents)[0] if each == name else archive.read(each)
                    new.writestr(each, data)
    else:
        with path.open("rb") as file:
            if not _is_newer(file.read(2)):
                return None
        rest = path.read_bytes()
        for _ in range(_PICKLES_IN_OLD_FILE):
            translated, length = _translate(rest)
            copy.write(translated)
            rest = rest[length:]
        copy.write(rest)
    copy.seek(0)
    return copy


def _is_newer(start: bytes) -> bool:
    return start[:1] == pickle.PROTO and start[1] > 2


def _translate(data: bytes) -> tuple[bytes, int]:
    """Translate the first pickle in `data` to protocol 2. Also return its original length."""
    # Strings stay strings until the end, since STACK_GLOBAL turns the last two into a name.
    items: list[bytes | str] = []
    memo: dict[object, str | None] = {}
    source = io.BytesIO(data)
    for opcode, argument, start in pickletools.genops(source):
        name = opcode.name
        if name in _TEXT:
            items.append(str(argument))
        elif name in _BYTES:
            assert isinstance(argument, bytes | bytearray)
            items += [b"c_codecs\nencode\n", argument.decode("latin1"), "latin1"]
            items.append(pickle.TUPLE2 + pickle.REDUCE)
        elif name == "STACK_GLOBAL":
            module, member = items[-2:]
            if not (isinstance(module, str) and isinstance(member, str)) or "\n" in module + member:
                raise pickle.UnpicklingError("a global without a name")
            items[-2:] = [f"c{module}\n{member}\n".encode()]
        elif name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            index = argument if isinstance(argument, int) else len(memo)
            memo[index] = items[-1] if isinstance(items[-1], str) else None
            if memo[index] is None:
                items.append(pickle.LONG_BINPUT + struct.pack("<I", index))
        elif name in ("BINGET", "LONG_BINGET") and memo[argument] is not None:
            items.append(str(memo[argument]))
        elif name != "FRAME":
            items.append(_REPLACED.get(name, data[start : source.tell()]))
    return _assemble(items), source.tell()


def _assemble(items: list[bytes | str]) -> bytes:
    """Join opcodes and strings into a pickle. Each string is stored once, to bound memory use."""
    output, indices = bytearray(), dict[str, bytes]()
    for item in items:
        if isinstance(item, bytes):
            output += item
        elif item in indices:
            output += pickle.LONG_BINGET + indices[item]
        else:
            indices[item] = struct.pack("<I", _FIRST_TEXT_INDEX + len(indices))
            encoded = item.encode("utf-8", "surrogatepass")
            output += pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded
            output += pickle.LONG_BINPUT + indices[item]
    return bytes(output)
