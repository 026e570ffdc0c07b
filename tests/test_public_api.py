"""The public names and signatures. A line of the list may gain options, and is never removed."""

import enum
import inspect
from pathlib import Path

import rlx_jax as rlx

LIST = Path(__file__).parent / "data" / "public_api.txt"


def described(name, value):
    is_flax = inspect.isclass(value) and any("flax" in c.__module__ for c in value.__mro__)
    if is_flax or isinstance(value, enum.EnumType):  # Flax's constructors, and the table's names.
        return name
    signature = inspect.signature(value)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def lines():
    return [
        described(f"{module.__name__}.{name}", getattr(module, name))
        for module in (rlx, rlx.nnx, rlx.linen, rlx.splat)
        for name in sorted(module.__all__)
    ]


def test_names_and_signatures():
    assert lines() == LIST.read_text().splitlines()


def test_nothing_else_is_exported():
    names = {n for n, v in vars(rlx).items() if not n.startswith("_") and not inspect.ismodule(v)}
    assert names == set(rlx.__all__)
