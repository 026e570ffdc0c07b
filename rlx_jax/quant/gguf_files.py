"""Reads llama.cpp's GGUF files, through the `gguf` package."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import jax.numpy as jnp
import numpy as np
from jax import Array
from rich.console import Console
from rich.progress import track

from rlx_jax.lowering.common.quant.foreign import GGUF_BLOCKS
from rlx_jax.primitives.quant.packed import Packed, unpack

_PLAIN = ("f32", "f16", "bf16", "f64", "i8", "i16", "i32", "i64")
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


class _Refusal(ValueError):
    """An error of ours, which already names its cause."""


class _Reader(gguf.GGUFReader):
    """Checks each tensor before the package maps it, since its own errors name none."""

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        for field in fields:
            *_, dims, (number,), (offset,) = field.parts
            known = {int(each): each for each in gguf.GGMLQuantizationType}.get(int(number))
            name = known.name if known is not None else f"number {number}"
            if known is None or name.lower() not in (*_PLAIN, *GGUF_BLOCKS):
                raise _Refusal(
                    f"its tensor {field.name} has the type {name}, and only floats, integers and "
                    f"{', '.join(GGUF_BLOCKS).upper()} can be read. Use another quantisation"
                )
            block, size = gguf.GGML_QUANT_SIZES[known]
            if dims.size and dims[0] % block:
                raise _Refusal(
                    f"its tensor {field.name} has rows of {dims[0]}, which {name} cannot hold"
                )
            end = int(start_offs) + int(offset) + math.prod(dims.tolist()) // block * size
            if end > len(self.data):
                raise _Refusal(
                    f"it is cut short: its tensor {field.name} ends at byte {end:,}, but it has "
                    f"only {len(self.data):,}. Download it again"
                )
        super()._build_tensors(start_offs, fields)


def _open(path: Path) -> _Reader:
    with path.open("rb") as file:
        start = file.read(32)
    try:
        if not start.startswith(b"GGUF"):
            raise _Refusal(f"it is not a GGUF file: it starts with {start!r}, and not with GGUF")
        reader = _Reader(path)
        if reader.byte_order != "I":
            raise _Refusal(
                "its byte order is not this machine's. Convert it with gguf-convert-endian"
            )
    except _Refusal as error:
        raise ValueError(f"load_gguf cannot read {path}: {error}.") from None
    except (ValueError, IndexError, KeyError) as error:
        raise ValueError(
            f"load_gguf cannot read {path}: its header is cut short or damaged, or of a version "
            f"that the gguf package does not know ({error})."
        ) from error
    return reader


def _parts(path: Path) -> Iterator[Path]:
    """Yields the files of a model, which llama.cpp numbers if it has split it."""
    found = _PART.search(path.name)
    if not found:
        yield path
        return
    for number in range(1, int(found[1]) + 1):
        yield path.with_name(f"{path.name[: found.start()]}-{number:05}-of-{found[1]}.gguf")


def _convert(tensor: gguf.ReaderTensor) -> Packed | Array:
    name, data = tensor.tensor_type.name.lower(), tensor.data
    if name in GGUF_BLOCKS:
        packed = Packed.from_gguf(np.atleast_2d(data), name)
        return packed if data.ndim > 1 else unpack(packed)[:, 0]
    data = data.view(jnp.bfloat16) if name == "bf16" else data
    return jnp.array(data.swapaxes(-1, -2) if data.ndim > 1 else data)


def load_gguf(path: str | os.PathLike[str]) -> tuple[dict[str, Packed | Array], dict[str, Any]]:
    """Reads a GGUF file, with a progress bar on a terminal.

    The file is memory-mapped, and each tensor is rearranged a few columns at a time, so no weight
    is ever made dense. Any part of a model that llama.cpp has split stands for all of them.

    Returns:
        The tensors and the metadata, by their names in the file. A matrix is `[in, out]`: a
            `Packed` if it is quantised, and else an array. So the table of embeddings is
            `tensors["token_embd.weight"].T`.

    Raises:
        ValueError: If the file is not GGUF, is cut short, or has a type that cannot be read.
    """
    readers = list(map(_open, _parts(Path(path))))
    # The package adds three fields of its own, for the header.
    fields = (field for field in readers[0].fields.values() if not field.name.startswith("GGUF."))
    metadata = {field.name: field.contents() for field in fields}
    stored, screen = (
        [tensor for reader in readers for tensor in reader.tensors],
        Console(stderr=True),
    )
    is_shown = screen.is_terminal or screen.is_jupyter
    progress = track(
        stored, f"Loading {Path(path).name}", console=screen, transient=True, disable=not is_shown
    )
    return {tensor.name: _convert(tensor) for tensor in progress}, metadata
