import csv
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive

import rlx_jax as rlx
from rlx_jax import OpCaps, OpKind
from rlx_jax.ir.equations import kind_of
from rlx_jax.ir.kinds import Classified
from rlx_jax.ir.walk import sub_jaxprs, walk

PREDICATES = {
    "is_elementwise": OpCaps.ELEMENTWISE,
    "is_blas": OpCaps.BLAS,
    "is_fusion_boundary": OpCaps.FUSION_BOUNDARY,
    "is_reduction": OpCaps.REDUCTION,
    "is_leaf": OpCaps.LEAF,
    "is_const_foldable": OpCaps.CONST_FOLDABLE,
    "is_fused": OpCaps.FUSED,
    "is_transform_eligible": OpCaps.TRANSFORM,
    "has_nested_body": OpCaps.NESTED_BODY,
    "is_nondeterministic": OpCaps.NONDETERMINISTIC,
}


def test_a_kind_is_its_name():
    assert OpKind.GROUP_NORM == "group_norm" == f"{OpKind.GROUP_NORM}"
    assert OpKind("matmul").caps == OpCaps.BLAS | OpCaps.FUSION_BOUNDARY
    assert len(OpKind) >= 185


@pytest.mark.skipif("RLX_OP_KINDS_TSV" not in os.environ, reason="RLX_OP_KINDS_TSV is not set")
def test_the_table_matches_its_specification():
    with Path(os.environ["RLX_OP_KINDS_TSV"]).open() as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    assert len(rows) == 184
    for row in rows:
        assert OpKind(row["name"]).caps == OpCaps(
            sum(OpCaps[c].value for c in row["caps"].split("|"))
        )


def test_an_unclassified_kind_fails_as_it_is_defined():
    with pytest.raises((TypeError, RuntimeError)) as raised:

        class Kinds(Classified):
            KNOWN = "known", OpCaps.NONE
            FORGOTTEN = "forgotten"

    assert "'forgotten' has None" in f"{raised.value} {raised.value.__cause__}"


def test_predicates_read_the_table():
    assert set(PREDICATES.values()) == set(OpCaps)
    for name, flag in PREDICATES.items():
        assert {k for k in OpKind if getattr(k, name)} == {k for k in OpKind if k.caps & flag}
    assert len(rlx.fused_kinds()) == 17
    assert OpKind.SELECTIVE_SCAN in rlx.fused_kinds()
    assert OpKind.FUSED_MATMUL_RESIDUAL not in rlx.fused_kinds()


def test_invariants():
    for kind in OpKind:
        assert kind.is_fusion_boundary or not kind.is_blas
        assert not (kind.is_leaf and (kind.is_elementwise or kind.is_fusion_boundary))
        assert not (kind.is_nondeterministic and kind.is_const_foldable)


def kinds(f):
    return [kind_of(visit.eqn) for visit in walk(jax.make_jaxpr(f)(jnp.eye(4)))]


def conv(rank, step=1):
    def run(x):
        image = x.reshape(1, 1, *[1] * (rank - 2), 4, 4)
        return lax.conv_general_dilated(image, image, [1] * rank, [(0, 0)] * rank, [step] * rank)

    return run


INDEX = jnp.array([2, 0, 1, 1])


@pytest.mark.parametrize(
    ("kind", "f"),
    [
        ("activation", jnp.tanh),
        ("binary", lambda x: x**3),
        ("compare", lambda x: x < 1),
        ("where", lambda x: jnp.where(x > 0, x, 1)),
        ("cast", lambda x: x.astype("bfloat16")),
        ("stop_gradient", lax.stop_gradient),
        ("matmul", lambda x: x @ x),
        ("dot_general", lambda x: lax.dot_general(x, x, (((0,), (0,)), ((), ())))),
        ("conv", conv(2)),
        ("conv_3d", conv(3)),
        ("conv_transpose_2d", conv(2, 2)),
        ("conv_transpose_3d", conv(3, 2)),
        ("narrow", lambda x: x[1:3]),
        ("slice", lambda x: lax.slice(x, (0, 0), (4, 4), (2, 1))),
        ("gather", lambda x: jnp.take(x, INDEX, 0)),
        ("gather_nd", lambda x: x[INDEX, INDEX]),
        ("gather_elements", lambda x: jnp.take_along_axis(x, INDEX[:, None], 1)),
        ("scatter_add", lambda x: jax.ops.segment_sum(x, INDEX, 3)),
        ("scatter_nd", lambda x: x.at[INDEX, INDEX].set(2)),
        ("scatter_elements", lambda x: jax.vmap(lambda row, i: row.at[i].set(2))(x, INDEX)),
        ("dense_solve", lambda x: jnp.linalg.solve(x, x)),
        ("batched_dense_solve", lambda x: jnp.linalg.solve(jnp.stack([x, x]), x)),
        ("eigh", jnp.linalg.eigh),
        ("eigh_batch", lambda x: jnp.linalg.eigh(x[None])),
        ("reduce", jnp.mean),
        ("top_k", lambda x: lax.top_k(x, 2)),
        ("rng_uniform", lambda x: jax.random.uniform(jax.random.key(0))),
        ("layer_norm", rlx.layer_norm),
    ],
)
def test_equations_map_to_kinds(kind, f):
    assert kind in kinds(f)


def test_calls_are_transparent():
    assert kinds(jax.jit(jax.checkpoint(lax.sin))) == [None, None, OpKind.ACTIVATION]


def test_an_unknown_primitive_is_opaque():
    mystery = Primitive("mystery")
    mystery.def_abstract_eval(lambda x, body: x)
    body = jax.make_jaxpr(lax.sin)(1.0)
    assert kinds(lambda x: mystery.bind(x, body=body)) == [OpKind.CUSTOM]


@jax.custom_vjp
def with_own_vjp(x):
    return x * 2


with_own_vjp.defvjp(lambda x: (x * 2, None), lambda _, g: (g * 2,))


@pytest.mark.parametrize(
    ("kind", "f"),
    [
        ("if", lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x)),
        ("while", lambda x: lax.while_loop(lambda x: x.sum() < 9, lambda x: x * 2, x)),
        ("scan", lambda x: lax.map(jnp.sin, x)),
        ("custom_fn", jax.nn.relu),
        ("custom_fn", with_own_vjp),
    ],
)
def test_nested_body_kinds_have_sub_jaxprs(kind, f):
    equations = [visit.eqn for visit in walk(jax.make_jaxpr(f)(jnp.eye(4)))]
    nested = [eqn for eqn in equations if kind_of(eqn) and kind_of(eqn).has_nested_body]
    assert [kind_of(eqn) for eqn in nested] == [kind]
    assert list(sub_jaxprs(nested[0]))
