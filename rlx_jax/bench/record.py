"""The record of which op has compiled to machine code, on which backend, for which device.

`rlx-jax compile --record` writes it, `rlx-jax compile --check` verifies it, and the docs' claims
are made from it.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from rlx_jax.atomic_write import atomic_write

PATH = Path(__file__).with_name("compiled.json")

Checked = Literal["ci", "once"]
"""An entry is "ci" if every CI run compiles it again, and "once" if it may since have broken."""


class Claim(NamedTuple):
    """The statement that one backend's lowering of an op compiles for a device."""

    op: str
    backend: str
    device: str


@dataclasses.dataclass(frozen=True)
class Record:
    """The claims, each with how often it is checked."""

    claims: Mapping[Claim, Checked]

    @classmethod
    def load(cls) -> "Record":
        return cls(
            {
                Claim(op, backend, device): checked
                for backend, ops in json.loads(PATH.read_text()).items()
                for op, devices in ops.items()
                for device, checked in devices.items()
            }
        )

    def save(self) -> None:
        """Writes a line for each backend and op, so that a change makes a small diff."""
        sections = []
        for backend in sorted({claim.backend for claim in self.claims}):
            ops = sorted({claim.op for claim in self.claims if claim.backend == backend})
            lines = [
                f'    "{op}": {json.dumps(self.devices(op, backend), sort_keys=True)}' for op in ops
            ]
            sections.append(f'  "{backend}": {{\n' + ",\n".join(lines) + "\n  }")
        with atomic_write(PATH) as file:
            file.write(("{\n" + ",\n".join(sections) + "\n}\n").encode())

    def devices(self, op: str, backend: str) -> dict[str, Checked]:
        """Returns the devices for which this lowering has compiled."""
        own = (claim for claim in self.claims if (claim.op, claim.backend) == (op, backend))
        return {claim.device: self.claims[claim] for claim in own}

    def update(self, verdicts: Mapping[Claim, bool], checked: Checked) -> "Record":
        """Returns the record with what compiled, and without what did not. "ci" entries stay so."""
        claims: dict[Claim, Checked] = dict(self.claims)
        for claim, has_compiled in verdicts.items():
            if not has_compiled:
                claims.pop(claim, None)
            elif claims.get(claim) != "ci":
                claims[claim] = checked
        return Record(claims)

    def refuted_by(self, verdicts: Mapping[Claim, bool]) -> list[Claim]:
        """Returns the claims that were just tried, and did not compile."""
        return [claim for claim in self.claims if verdicts.get(claim) is False]
