"""Niantic's `.spz`. Versions 1 to 3 are one gzip stream, and version 4 is several of Zstandard."""

import dataclasses
import gzip
import io
import os
import struct
import zlib
from typing import BinaryIO

import numpy as np

from rlx_jax.splat.axes import from_axes
from rlx_jax.splat.decoding import FormatError, bit_fields, cut_short, harmonics, warn, with_largest
from rlx_jax.splat.scene import Scene

_Stream = BinaryIO | gzip.GzipFile

_MAGIC = b"NGSP"
_HEADER = struct.Struct("<4sIIBBBB")
_CONTENTS_OFFSET = struct.Struct("<I12x")  # What version 4 adds to the header.
_STREAM_SIZES = struct.Struct("<QQ")
_ANTIALIASED, _HAS_EXTENSIONS = 1, 2
_RECORD = struct.Struct("<II")  # An extension's type and length.
_AXES_EXTENSION = 0xADBE0003
_MOST_EXTENSIONS = 1024
_USUAL_AXES = "RUB"
_AXES = [_USUAL_AXES] + [x + y + z for z in "BF" for y in "DU" for x in "LR"]
_AXES += [x + y + z for y in "FB" for z in "DU" for x in "LR"]
_COLOR_SCALE = 0.15
_PIECE = 2**20
# The most that one compressed byte can stand for.
_DEFLATE_RATIO, _ZSTANDARD_RATIO = 1032, 2**15


@dataclasses.dataclass(frozen=True)
class _Header:
    version: int
    count: int
    degree: int
    fraction_bits: int
    flags: int
    streams: int
    axes: str = _USUAL_AXES

    @property
    def widths(self) -> list[int]:
        """The bytes of a splat's position, opacity, colour, scales, rotation and harmonics."""
        position, rotation = 6 if self.version == 1 else 9, 3 if self.version < 3 else 4
        return [position, 1, 3, 3, rotation, 3 * ((self.degree + 1) ** 2 - 1)]

    @property
    def size(self) -> int:
        return self.count * sum(self.widths)


def read(file: BinaryIO, max_bytes: int) -> Scene:
    is_gzip = file.read(2) == b"\x1f\x8b"
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    header, parts = (_gzip_parts if is_gzip else _zstandard_parts)(file, size, max_bytes)
    if header.flags & _ANTIALIASED:
        warn("the scene was trained with antialiasing, so its smallest splats will look too solid.")
    if header.axes[1:] in ("FD", "BU"):
        warn(
            f"its axes are {header.axes}, which Niantic's library writes half a turn about x away."
        )
    pairs = zip(parts, header.widths, strict=True)
    arrays = (np.frombuffer(part, np.uint8).reshape(header.count, width) for part, width in pairs)
    return from_axes(header.axes, _decode(header, *arrays))


def _take(stream: _Stream, size: int, what: str) -> bytearray:
    """Reads exactly `size` bytes. Memory grows with what is there, and not with what is claimed."""
    data = bytearray()
    while len(data) < size:
        if not (piece := stream.read(min(size - len(data), _PIECE))):
            raise cut_short(what, size, len(data))
        data += piece
    return data


def _read_header(stream: _Stream, versions: range, most: int, max_bytes: int) -> _Header:
    """Reads and checks the header. `most` is the most that a file of this size could expand to."""
    magic, *fields = _HEADER.unpack(_take(stream, _HEADER.size, "the header's fields"))
    header = _Header(*fields)
    if magic != _MAGIC:
        raise FormatError(f"it is not an SPZ file, which starts with {_MAGIC} and not {magic}.")
    if header.version not in versions or header.degree > 4 or header.fraction_bits > 24:
        raise FormatError(
            f"it has version {header.version}, harmonics of degree {header.degree} and "
            f"{header.fraction_bits} fractional bits. The most that can be read are "
            f"{versions[-1]}, 4 and 24."
        )
    if header.size > most:
        raise FormatError(
            f"it is cut short: {header.count:,} splats need {header.size:,} bytes, and a file of "
            f"its size expands to at most {most:,}. Download or export it again."
        )
    _check_limit(header.size, max_bytes)
    return header


def _with_extensions(header: _Header, stream: _Stream, end: int) -> _Header:
    """Reads the records from here to `end`. Only one of them changes what the splats mean."""
    for _ in range(_MOST_EXTENSIONS):
        if not header.flags & _HAS_EXTENSIONS or stream.tell() >= end:
            return header
        kind, length = _RECORD.unpack(_take(stream, _RECORD.size, "an extension's fields"))
        if length > end - stream.tell():
            raise cut_short("an extension's fields", length, end - stream.tell())
        if kind != _AXES_EXTENSION:
            stream.seek(length, os.SEEK_CUR)
        elif length == 4 and (index := int.from_bytes(stream.read(4), "little")) < len(_AXES):
            header = dataclasses.replace(header, axes=_AXES[index])
        else:
            raise FormatError("it declares a coordinate system that SPZ does not define.")
    raise FormatError(f"it has {_MOST_EXTENSIONS:,} extensions or more.")


def _check_limit(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise FormatError(
            f"it expands to {size:,} bytes or more, past the limit of {max_bytes:,}. "
            "If you trust it, raise max_bytes."
        )


def _gzip_parts(file: BinaryIO, size: int, max_bytes: int) -> tuple[_Header, list[bytearray]]:
    """Reads a file of version 1 to 3, and returns its header and the bytes of each field."""
    try:
        with gzip.GzipFile(fileobj=file) as stream:
            header = _read_header(stream, range(1, 4), size * _DEFLATE_RATIO, max_bytes)
            start, total = stream.tell(), 0
            # To the end, for the checksum, and keeping nothing until the size is known to be right.
            while piece := stream.read(_PIECE):
                _check_limit(total := total + len(piece), max_bytes)
            if total < header.size:
                raise cut_short(f"{header.count:,} splats", header.size, total)
            if total > header.size and not header.flags & _HAS_EXTENSIONS:
                warn(f"the file has {total - header.size:,} bytes more than its header declares.")
            stream.seek(start)
            parts = [_take(stream, header.count * width, "the splats") for width in header.widths]
            return _with_extensions(header, stream, start + total), parts
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise FormatError(f"its gzip stream is cut short or damaged: {error}") from None


def _zstandard_parts(file: BinaryIO, size: int, max_bytes: int) -> tuple[_Header, list[bytearray]]:
    """Reads a file of version 4, and returns its header and the bytes of each field."""
    header = _read_header(file, range(4, 5), size * _ZSTANDARD_RATIO, max_bytes)
    (offset,) = _CONTENTS_OFFSET.unpack(_take(file, _CONTENTS_OFFSET.size, "the header's fields"))
    header = _with_extensions(header, file, offset)
    file.seek(offset)
    contents = _take(file, header.streams * _STREAM_SIZES.size, "the streams' sizes")
    streams = list(_STREAM_SIZES.iter_unpack(contents))
    sizes = [header.count * width for width in header.widths]
    if (expanded := [full for _, full in streams]) != list(filter(None, sizes)):
        raise FormatError(f"its streams expand to {expanded}, and its splats need {sizes} bytes.")
    if (needed := sum(packed for packed, _ in streams)) > size - file.tell():
        raise cut_short("its streams", needed, size - file.tell())

    import zstandard

    def expand(packed: int, full: int) -> bytearray:
        stream = zstandard.ZstdDecompressor().stream_reader(io.BytesIO(file.read(packed)))
        data = _take(stream, full, "the splats in a stream")
        if stream.read(1):
            raise FormatError(f"a stream expands past the {full:,} bytes that it declares.")
        return data

    try:
        parts = [expand(*stream) for stream in streams]
    except zstandard.ZstdError as error:
        raise FormatError(f"a Zstandard stream is damaged: {error}") from None
    return header, parts + [bytearray()] * (len(sizes) - len(parts))


def _decode(header: _Header, *parts: np.ndarray) -> Scene:
    """Turns the quantised fields into a scene, which is still in the file's own axes."""
    positions, alphas, colors, scales, rotations, rest = parts
    if header.version == 1:
        means = positions.view("<f2")
    else:  # 24 bits, put at the top of 32 so that they keep their sign.
        words = np.pad(positions.reshape(-1, 3), [(0, 0), (1, 0)]).view("<i4")
        means = words.reshape(-1, 3) / 2.0 ** (8 + header.fraction_bits)
    if header.version < 3:
        xyzw = with_largest(rotations / 127.5 - 1, np.full(header.count, 3))
    else:
        fields = bit_fields(rotations.view("<u4")[:, 0], 2, 1, 9, 1, 9, 1, 9)
        others = np.where(fields[:, 1::2], -1, 1) * fields[:, 2::2] / (511 * np.sqrt(2))
        xyzw = with_largest(others, fields[:, 0])
    rest = rest.reshape(header.count, rest.shape[1] // 3, 3) / np.float32(128) - 1
    coefficients = harmonics((colors / 255 - 0.5) / _COLOR_SCALE, rest)
    quats = np.roll(xyzw, 1, axis=1)
    return Scene(means, quats, np.exp(scales / 16 - 10), alphas[:, 0] / 255, coefficients)
