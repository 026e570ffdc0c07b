"""Says what is wrong when the installed Flax does not work with the installed JAX."""

import contextlib
import importlib
import importlib.metadata
from collections.abc import Iterator

import jax

FIX = 'pip install -U "jax>=0.10.2,<0.12.2" "flax>=0.12.8,<0.13"'
"""The newest releases in these ranges work together, on each supported version of Python."""


@contextlib.contextmanager
def importing_flax(api: str) -> Iterator[None]:
    """Imports `flax.nnx` or `flax.linen` before the block does, and explains any failure.

    Flax uses JAX's private names, so a pair that does not fit fails deep inside it, with an error
    that names neither version.
    """
    try:
        importlib.import_module(f"flax.{api}")
    except (ImportError, AttributeError, TypeError) as error:
        raise ImportError(
            f"flax.{api} of Flax {importlib.metadata.version('flax')} cannot be imported on JAX "
            f"{jax.__version__} ({type(error).__name__}: {error}). Install a pair that works, and "
            f"restart Python:\n\n    {FIX}"
        ) from error
    yield
