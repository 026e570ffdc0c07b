"""Trains a small Llama data- and tensor-parallel, over several processes.

On one machine, as two processes of two CPU devices, checked against a single device:

    python examples/distributed.py --local 2

On a cluster, run it once on each host. See docs/sharding.md.
"""

import argparse
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import llama
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P

import rlx_jax as rlx

CONFIG = llama.Config(256, 128, 256, 2, 4, 2)  # A token is a byte.
LENGTH, SEQUENCES_A_REPLICA, TENSOR_PARALLEL = 64, 4, 2
TEXT = Path(__file__).parent / "data" / "alice.txt"


def partition(path: Any, weight: Array) -> P:
    """Each block splits its inner width, and the head splits the vocabulary."""
    name = jax.tree_util.keystr(path)
    if "o_proj" in name or "down_proj" in name:
        return P("model")
    return P(None, "model") if "_proj" in name or "lm_head" in name else P()


def loss(model: Any, tokens: Array) -> Array:
    """`llama.loss`, with a sharding wherever a matmul sums over the model axis."""

    def joined(x: Array, layer: nnx.Linear) -> Array:
        return jnp.dot(x, layer.kernel[...], out_sharding=P("data"))

    def norm(x: Array, layer: Any) -> Array:
        return rlx.rms_norm(x, layer.scale[...], epsilon=CONFIG.rms_norm_eps)

    x = model.embed_tokens.embedding[...].at[tokens[:, :-1]].get(out_sharding=P("data"))
    for block in model.layers:
        attention, mlp, h = block.self_attn, block.mlp, norm(x, block.input_layernorm)
        q, k, v = (
            project(h).reshape(*h.shape[:2], -1, CONFIG.head_size)
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        mixed = rlx.dot_product_attention(rlx.rope(q), rlx.rope(k), v, is_causal=True)
        x += joined(mixed.reshape(x.shape), attention.o_proj)
        h = norm(x, block.post_attention_layernorm)
        x += joined(rlx.swiglu(mlp.gate_proj(h), mlp.up_proj(h)), mlp.down_proj)
    return rlx.linear_cross_entropy(
        norm(x, model.norm), model.output_kernel(), tokens[:, 1:]
    ).mean()


def trainer(loss: Any, model: Any) -> Any:
    """A function that takes a batch, makes a step and gives the loss."""
    optimizer = optax.adam(3e-3)
    state = [model, jax.jit(optimizer.init)(model)]

    @jax.jit
    def step(model: Any, moments: Any, tokens: Array) -> Any:
        value, gradients = jax.value_and_grad(loss)(model, tokens)
        updates, moments = optimizer.update(gradients, moments)
        return value, optax.apply_updates(model, updates), moments

    def run(tokens: Any) -> float:
        value, *state[:] = step(*state, tokens)
        return float(value)

    return run


def train(steps: int, check: bool) -> None:
    replicas = jax.device_count() // TENSOR_PARALLEL
    mesh = jax.make_mesh((replicas, TENSOR_PARALLEL), ("data", "model"))

    def placed(array: Any, spec: P) -> Array:
        """Every process has the whole array, and keeps its own part."""
        sharding = jax.NamedSharding(mesh, spec)
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)

    text = np.frombuffer(TEXT.read_bytes(), np.uint8).astype(np.int32)
    shape = steps, replicas * SEQUENCES_A_REPLICA, 1
    batches = text[
        np.random.default_rng(0).integers(len(text) - LENGTH, size=shape) + np.arange(LENGTH + 1)
    ]
    plain = llama.Llama(CONFIG, nnx.Rngs(0))
    model = jax.tree.map_with_path(lambda path, w: placed(w, partition(path, w)), plain)
    with jax.set_mesh(mesh):
        report = rlx.explain(jax.grad(loss), model, placed(batches[0], P("data")))
        step = trainer(loss, model)
        losses = [step(placed(batch, P("data"))) for batch in batches]
    if jax.process_index() == 0:
        print(f"{jax.process_count()} processes, mesh {dict(mesh.shape)}\n{report}")
        print(f"loss {losses[0]:.4f} → {losses[-1]:.4f}")
        if check:
            np.testing.assert_allclose(losses, list(map(trainer(llama.loss, plain), batches)), 1e-3)
            print("Every step's loss is that of the plain model on one device.")


def launch(count: int, steps: int) -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, f"--steps={steps}", "--check"]
    command += [f"--coordinator={address}", f"--processes={count}"]
    settings = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(TENSOR_PARALLEL)}
    workers = [subprocess.Popen([*command, f"--process={i}"], env=settings) for i in range(count)]
    try:
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.2)
    finally:
        for worker in workers:  # The others would wait for one that has failed.
            worker.kill()
    return int(any(codes))


def main() -> int:
    parser = argparse.ArgumentParser(description="Train a small Llama over several processes.")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--check", action="store_true", help="compare with a single device")
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("--local", type=int, metavar="N", help="start N processes on this machine")
    where.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    where.add_argument("--detect", action="store_true", help="ask Slurm, Open MPI or the TPU pod")
    parser.add_argument("--processes", type=int, help="with --coordinator: how many there are")
    parser.add_argument("--process", type=int, help="with --coordinator: this one's number")
    options = parser.parse_args()
    if options.local:
        return launch(options.local, options.steps)
    if options.detect:
        jax.distributed.initialize()
    else:
        is_local = options.coordinator.startswith("127.")
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process,
            cluster_detection_method="deactivate",
            coordinator_bind_address=options.coordinator if is_local else None,
        )
    train(options.steps, options.check)
    return 0


if __name__ == "__main__":
    sys.exit(main())
