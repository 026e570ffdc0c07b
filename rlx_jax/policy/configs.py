"""Configs: the block sizes that `tune` may try for a native lowering."""

import dataclasses
import itertools
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Config:
    """Values for some of a native's named sizes. The others keep the native's own defaults."""

    sizes: tuple[tuple[str, int], ...] = ()
    """Each name and its value, sorted by name."""
    scale: float = 1.0
    """Multiplies every default. Only entries that come from a tuning file of format 1 set it."""

    @classmethod
    def of(cls, **sizes: int) -> "Config":
        """Returns the config that sets these sizes."""
        return cls(tuple(sorted(sizes.items())))

    def get(self, name: str, default: float) -> float:
        """Returns the value for `name`, which is a fraction if `scale` makes it one."""
        return dict(self.sizes).get(name, default * self.scale)

    def size(self, name: str, default: int) -> int:
        """Returns the value for `name`, as a whole number of at least 1."""
        return max(int(self.get(name, default)), 1)

    def __str__(self) -> str:
        parts = [f"{name}={value}" for name, value in self.sizes]
        return ", ".join(parts + [f"blocks ×{self.scale:g}"] * (self.scale != 1))


DEFAULT_CONFIG = Config()


def grid(**alternatives: Sequence[int]) -> tuple[Config, ...]:
    """Returns every combination in which each size has its default or one of its alternatives.

    The combination of all the defaults is left out, because `tune` always tries that one.

    >>> [str(config) for config in grid(rows=(64,), warps=(8,))]
    ['warps=8', 'rows=64', 'rows=64, warps=8']
    """
    choices = [[{}, *({name: value} for value in values)] for name, values in alternatives.items()]
    combinations = itertools.islice(itertools.product(*choices), 1, None)
    return tuple(
        Config.of(**{name: value for part in parts for name, value in part.items()})
        for parts in combinations
    )
