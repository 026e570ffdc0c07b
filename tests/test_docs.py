"""Every Python snippet of the manual runs, or is a list of signatures that are the real ones."""

import ast
import contextlib
import doctest
import inspect
import operator
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from programs import rms
from support import normal, param

import rlx_jax as rlx
from rlx_jax.bench.specs.splats.cases import random_scene

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text()
    for path in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md"))
}
SNIPPETS = {
    name: re.findall(r"```python\n(.*?)```", PAGES[name], re.DOTALL) for name in sorted(PAGES)
}
del SNIPPETS["custom-kernels.md"]  # The tests of custom ops run it.


def what_a_reader_would_have():
    def loss(params, batch):
        return jnp.square(rms(batch) @ params).sum()

    x, params, query = normal(4, 16), normal(16, 16), normal(2, 1, 2, 8)
    rlx.splat.save("scene.ply", rlx.splat.Scene(*(a[0] for a in random_scene(1, 5))))
    return {
        **{"jax": jax, "jnp": jnp, "nnx": nnx, "rlx": rlx},
        **{"x": x, "batch": x, "hidden": x, "params": params, "kernel": params},
        **{"loss": loss, "block": loss, "f": lambda x: jnp.tanh(x @ params)},
        **{"query": query, "keys": query, "values": query, "filled": np.array([1, 1])},
        **{"size": {"width": 640, "height": 480}, "target": 0.5, "labels": np.arange(4)},
        "model": nnx.RMSNorm(16, rngs=nnx.Rngs(0)),
        "train_step": nnx.jit(nnx.grad(lambda model, batch: model(batch).sum())),
    }


def check_signatures(text):
    for name, listed in re.findall(
        r"^rlx\.([\w.]+)\((.*?)\)(?: +#.*?)?$", text, re.MULTILINE | re.DOTALL
    ):
        real = inspect.signature(operator.attrgetter(name)(rlx)).parameters
        for word, default in re.findall(r"(\w+)(?:=([^,]+))?", listed):
            assert word in real, name
            assert default in ("", "...") or real[word].default == ast.literal_eval(default), name


@pytest.mark.parametrize(
    "page", [param(name, extended=name == "splats.md") for name in SNIPPETS if SNIPPETS[name]]
)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.setenv("RLX_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # Other tests would compile again.
    with contextlib.chdir(tmp_path):
        names = what_a_reader_would_have()
        for snippet in SNIPPETS[page]:
            if ", *," in snippet:
                check_signatures(snippet)
            else:
                exec(snippet, names)


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = (ROOT if name in ("README.md", "CONTRIBUTING.md") else ROOT / "docs") / (
                file or name
            )
            assert path.exists(), (name, file)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


PUBLIC = {
    n: getattr(module, n)
    for module in (rlx, rlx.quant, rlx.signal, rlx.spd, rlx.splat)
    for n in module.__all__
}


@pytest.mark.parametrize("name", [name for name in PUBLIC if ">>>" in PUBLIC[name].__doc__])
def test_docstring_examples(name):
    (test, *_) = doctest.DocTestFinder().find(PUBLIC[name], globs={**PUBLIC, "jnp": jnp})
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted > 0
    assert failed == 0
