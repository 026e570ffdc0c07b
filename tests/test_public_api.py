"""The public names and signatures. A line of the list may gain options, and is never removed."""

import enum
import inspect
import json
from pathlib import Path

import rlx_jax as rlx
from rlx_jax.passes import report

LIST = Path(__file__).parent / "data" / "public_api.txt"
MEMBERS = LIST.with_name("public_members.json")


def described(name, value):
    is_flax = inspect.isclass(value) and any("flax" in c.__module__ for c in value.__mro__)
    if is_flax or isinstance(value, enum.EnumType):  # Flax's constructors, and the table's names.
        return name
    signature = inspect.signature(value)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def members(value):
    """Those that a class of ours adds."""
    if isinstance(value, enum.EnumType):
        return [*value.__members__, *(n for n in vars(value) if n.startswith(("is_", "has_")))]
    own = [c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("rlx_jax")]
    names = (n for c in own for n in (*vars(c), *inspect.get_annotations(c)))
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def lines():
    return [
        described(f"{module.__name__}.{name}", getattr(module, name))
        for module in (rlx, rlx.nnx, rlx.linen, rlx.quant, rlx.signal, rlx.spd, rlx.splat)
        for name in sorted(module.__all__)
    ]


def test_names_and_signatures():
    assert lines() == LIST.read_text().splitlines()


def test_nothing_else_is_exported():
    names = {n for n, v in vars(rlx).items() if not n.startswith("_") and not inspect.ismodule(v)}
    assert names == set(rlx.__all__)


def test_no_member_of_a_class_is_lost():
    owners = {name: getattr(m, name) for m in (rlx, rlx.splat) for name in m.__all__}
    owners |= {c.__name__: c for c in (report.Report, report.Entry, report.Fusion, report.NearMiss)}
    pinned = json.loads(MEMBERS.read_text())
    lost = {name: set(pinned[name].split()) - set(members(owners[name])) for name in pinned}
    assert lost == {name: set() for name in owners if members(owners[name])}
