"""The PLY container: a text header, and then a table for each element that it declares."""

import dataclasses
import io
import itertools
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import BinaryIO, TextIO

import numpy as np

from rlx_jax.splat.decoding import FormatError, cut_short, warn

_LONGEST_HEADER = 2**20
_FIRST_LINE = re.compile(rb"(?:\xef\xbb\xbf)?[ \t]*ply[ \t]*(\r*\n|\r)")
_ORDERS = {"ascii": None, "binary_little_endian": "<", "binary_big_endian": ">"}
_C_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_TYPES = _C_TYPES | {"float": "f4", "double": "f8", "half": "f2", "int64": "i8", "uint64": "u8"}
_TYPES |= {np.dtype(code).name: code for code in _TYPES.values()}

Table = Mapping[str, np.ndarray]
"""A column for each property."""


@dataclasses.dataclass
class Element:
    """One table of the file, as the header declares it."""

    count: int
    types: dict[str, str] = dataclasses.field(default_factory=dict)
    """The NumPy type code of each property. For a list, it is the type of the list's length."""
    has_lists: bool = False

    def row(self, order: str) -> np.dtype:
        return np.dtype([(name, order + code) for name, code in self.types.items()])


@dataclasses.dataclass(frozen=True)
class Header:
    order: str | None
    """The byte order, `<` or `>`, or None for an ASCII file."""
    elements: dict[str, Element]


def read_header(file: BinaryIO) -> Header:
    """Reads the header, checks that the file is long enough, and leaves it at the first table."""
    lines, formats, elements = _header_lines(file), [], {}
    element = None
    for words in lines:
        match words:
            case []:
                pass
            case ["format", name, _] if name in _ORDERS and not formats:
                formats.append(name)
            case ["element", name, count] if _is_count(count) and name not in elements:
                element = elements[name] = Element(int(count))
            case ["property", kind, name] | ["property", "list", kind, _, name] if (
                element is not None and kind in _TYPES and name not in element.types
            ):
                element.types[name] = _TYPES[kind]
                element.has_lists |= words[1] == "list"
            case _:
                raise FormatError(f"its header has a bad or repeated line: {' '.join(words)!r:.80}")
    if not formats:
        raise FormatError("its header has no format line.")
    header = Header(_ORDERS[formats[0]], elements)
    _check_length(header, os.fstat(file.fileno()).st_size - file.tell())
    return header


def _is_count(word: str) -> bool:
    return word.isascii() and word.isdigit() and len(word) < 100


def _header_lines(file: BinaryIO) -> Iterator[list[str]]:
    start = file.read(_LONGEST_HEADER)
    if not (first := _FIRST_LINE.match(start)):
        raise FormatError("it is not a PLY file, whose first line is 'ply'. Check its extension.")
    # Binary data may start with the byte of LF, so that is left to it if lines end in CR alone.
    ending = rb"\r" if first[1] == b"\r" else rb"\r*\n"
    if not (last := re.search(rb"[\r\n][ \t]*end_header[ \t]*(%s|\Z)" % ending, start)):
        raise FormatError(f"it has no end_header line in its first {len(start):,} bytes.")
    file.seek(last.end())
    for line in start[first.end() : last.start()].split(first[1][-1:]):
        if not line.lstrip().startswith((b"comment", b"obj_info")):
            yield line.decode(errors="replace").split()


def _check_length(header: Header, held: int) -> None:
    elements = header.elements.values()
    what = " and ".join(f"{e.count:,} rows of {name}" for name, e in header.elements.items())
    if header.order is None:  # A value takes a digit and a space, but for the last.
        needed, unit = sum(2 * e.count * len(e.types) for e in elements) - 1, "bytes or more"
    else:
        needed, unit = sum(e.count * e.row(header.order).itemsize for e in elements), "bytes"
    if needed > held:
        raise cut_short(what, needed, held, unit)
    if header.order and held > needed and not any(e.has_lists and e.count for e in elements):
        warn(f"the file has {held - needed:,} bytes more than its header declares.")


def read_tables(file: BinaryIO, header: Header, names: Collection[str]) -> dict[str, Table]:
    """Returns those of the named tables that the file has, and closes the file."""
    with io.TextIOWrapper(file, "utf-8", "replace") as text:  # Only ASCII tables read from it.
        return _tables(file, text, header, names)


def _tables(
    file: BinaryIO, text: TextIO, header: Header, names: Collection[str]
) -> dict[str, Table]:
    tables, wanted = {}, set(names) & set(header.elements)
    for name, element in header.elements.items():
        if wanted <= set(tables):
            return tables
        if element.has_lists and element.count:
            raise FormatError(f"its element {name} has a list, which is allowed only after splats.")
        if not element.types:
            tables[name] = {}
        elif header.order is None:
            tables[name] = _text_table(text, name, element)
        else:
            rows = np.fromfile(file, element.row(header.order), element.count)
            tables[name] = {key: rows[key] for key in element.types}
    if header.order is None and any(line.strip("\0\x1a \t\n") for line in text):
        warn("the file has more rows than its header declares.")
    return tables


def _text_table(text: TextIO, name: str, element: Element) -> Table:
    lines = list(itertools.islice(filter(str.strip, text), element.count))
    if len(lines) < element.count:
        raise cut_short(f"the rows of {name}", element.count, len(lines), "lines")
    for index, line in enumerate(lines):
        if (count := len(line.split())) != len(element.types):
            raise FormatError(
                f"row {index + 1} of {name} has {count} values, and not the header's "
                f"{len(element.types)}. It may be cut short."
            )
    try:
        values = np.loadtxt(lines, comments=None, ndmin=2) if lines else np.empty((0, 0))
    except ValueError as error:
        raise FormatError(f"its element {name} is not all numbers: {error}") from None
    columns = values.reshape(element.count, len(element.types)).T
    return dict(zip(element.types, columns, strict=True))


def write_vertices(file: BinaryIO, names: list[str], rows: np.ndarray) -> None:
    lines = ["ply", "format binary_little_endian 1.0", f"element vertex {len(rows)}"]
    lines += [*(f"property float {name}" for name in names), "end_header", ""]
    file.write("\n".join(lines).encode())
    file.write(np.ascontiguousarray(rows, "<f4").data)
