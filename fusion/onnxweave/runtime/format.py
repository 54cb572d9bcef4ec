"""How a fused function is called in a stored model.

docs/reference/format.md describes the format.
"""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from onnxweave.cuda.targets import capability
from onnxweave.errors import InvalidInput, Unsupported
from onnxweave.runtime.encode import encode_plan, one_line
from onnxweave.runtime.plan import LaunchPlan

if TYPE_CHECKING:
    from onnxweave.cuda.assemble import Cubin

DOMAIN = "onnxweave"
DOMAIN_VERSION = 1
FORMAT_VERSION = 2
MAX_FUNCTIONS = 1024  # The names that the library registers.

_MAGIC = b"ONNXWEAV"
_HEADER = struct.Struct("<8sQ")  # The magic, and the number of images.
_IMAGE = struct.Struct("<3Q")  # Compute capability (0 for the first PTX), offset, size.
_ALIGNMENT = 16
_TARGET = re.compile(r"^\.target sm_(\d+)", re.M)


class Code(NamedTuple):
    ptx: str
    cubins: dict[str, bytes]  # By architecture. PTX for one that has no cubin.


def function_name(number: int) -> str:
    if not 0 <= number < MAX_FUNCTIONS:
        raise Unsupported(f"a model can hold at most {MAX_FUNCTIONS} different fused kernels")
    return f"Fused_{number}"


def function_count(names: Iterable[str]) -> int:
    """How many of the library's names reach to the last of these."""
    numbers = (re.fullmatch(r"Fused_(\d{1,4})", name) for name in names)
    return max((int(number[1]) + 1 for number in numbers if number), default=1)


def pack_code(ptx: str, cubins: Sequence[Cubin], other_ptx: Sequence[str] = ()) -> bytes:
    """The contents of a call's `code` input. `other_ptx` is for other targets than `ptx`'s."""
    images = [
        (0, ptx.encode()),
        *((int(_TARGET.findall(text)[0]), text.encode()) for text in other_ptx),
        *((capability(cubin.arch), cubin.image) for cubin in cubins),
    ]
    code = bytearray(_HEADER.pack(_MAGIC, len(images)) + bytes(_IMAGE.size * len(images)))
    for index, (target, image) in enumerate(images):
        code += bytes(-len(code) % _ALIGNMENT)
        _IMAGE.pack_into(code, _HEADER.size + index * _IMAGE.size, target, len(code), len(image))
        code += image + b"\0"
    return bytes(code)


def unpack_code(code: bytes) -> Code:
    (_, ptx), *others = _images(code)
    return Code(ptx.decode(), {f"sm_{target}": image for target, image in others})


def newest_ptx(code: bytes, arch: str) -> bytes:
    """What the library gives the driver for a GPU that has no cubin."""
    texts = {target: image for target, image in _images(code) if not image.startswith(b"\x7fELF")}
    first = texts.pop(0)
    texts[int(_TARGET.findall(first.decode())[0])] = first
    fitting = [target for target in texts if target <= capability(arch)]
    return texts[max(fitting)] if fitting else first


def _images(code: bytes) -> list[tuple[int, bytes]]:
    try:
        magic, count = _HEADER.unpack_from(code)
        table = list(_IMAGE.iter_unpack(code[_HEADER.size : _HEADER.size + count * _IMAGE.size]))
        if magic == _MAGIC and len(table) == count and all(o + n < len(code) for _, o, n in table):
            images = [(target, code[offset : offset + size]) for target, offset, size in table]
            if images and images[0][0] == 0 and images[0][1].isascii():
                return images
    except struct.error:
        pass
    raise InvalidInput("the fused model is damaged: its code is malformed")


def call_attributes(
    plan: LaunchPlan, code: bytes, origin: str | None = None
) -> dict[str, int | str | list[int]]:
    """`origin` names the call's nodes. Without it, equal layers get equal attributes."""
    encoded = encode_plan(plan)
    lines = [one_line(origin), *encoded.origins] if origin else []
    return {
        "origins": "".join(f"{line}\n" for line in lines),
        "format_version": FORMAT_VERSION,
        "code_hash": zlib.crc32(code),
        "plan": encoded.words,
        "strings": encoded.strings,
        "plan_hash": plan_hash(encoded.words, encoded.strings),
    }


def plan_hash(words: Sequence[int], strings: str) -> int:
    return zlib.crc32(struct.pack(f"<{len(words)}q", *words) + strings.encode())
