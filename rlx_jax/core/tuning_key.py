"""The text under which a tuning file keeps a call's timing. `docs/dispatch.md` documents it.

Users' files hold these texts. A change to one needs a new format, and a migration in
`policy/tuning_file.py`. That is why a key has no class or field name of ours in it.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from jax import ShapeDtypeStruct

from rlx_jax.core.call import Call


def tuning_key(call: Call, inputs: Sequence[ShapeDtypeStruct]) -> str:
    """Returns what the speed of `call` depends on, given its inputs on one device."""
    options = call.kernel.public_options(**call.attrs)
    words = [call.kernel.name, call.role, *(f"{t.dtype}{list(t.shape)}" for t in inputs)]
    words += [f"{name}={_text(call, name, options[name])}" for name in sorted(options)]
    given = _bits(call.given_operands)
    first = len(given) - call.kernel.added_operands
    words += [f"given={given[:first]}{given[first:].rstrip('0')}"]
    words += [f"wrt={_bits(step.wrt)}" for step in call.derivatives]
    words += [f"vmap={_bits(mapped)}" for mapped in call.vmaps]
    words += ["returns_residuals"] * call.returns_residuals
    return " ".join([*words, f"precision={call.precision}"])


def _bits(mask: Iterable[bool]) -> str:
    return "".join(str(int(on)) for on in mask)


def _text(call: Call, name: str, value: object) -> str:
    """Returns an option as text, and raises if that text could depend on a class of ours."""
    if not _is_plain(value):
        raise TypeError(
            f"A tuning key holds only numbers, text, dtypes, None and tuples of them, but {name} "
            f"of {call.kernel.name} is {value!r}. Give its Kernel a public_options function."
        )
    return str(value)


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | np.dtype | np.number | None)
