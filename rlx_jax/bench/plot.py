"""The chart of `compare`'s speed-ups."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from rlx_jax.bench.comparison import Comparison
from rlx_jax.bench.errors import UsageError
from rlx_jax.bench.workload import PASSES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = {
    "native": "#1a73e8",
    "triton": "#12b5cb",
    "common": "#8ab4f8",
    "stock": "#9aa0a6",
    "stock cudnn": "#5f6368",
    "pytorch": "#ee8434",
}


def check(path: Path) -> None:
    """Fails now, not after the measurements, if no chart can be written to `path`."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise UsageError("--plot needs matplotlib. Run: pip install matplotlib") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise UsageError(f"--plot needs an image file, such as .png or .svg, but got {path}.")


def draw(figures: Comparison) -> "Figure":
    """Returns a figure with a group of bars for each op, and a panel for each pass."""
    from matplotlib.figure import Figure

    ops = figures["ops"]
    names = [name for name in _COLOURS if any(name in op["variants"] for op in ops)]
    figure = Figure(figsize=(10, 1.4 + 0.18 * len(ops) * len(names)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    thickness = 0.8 / len(names)
    for panel, key in zip(panels, PASSES, strict=True):
        for slot, name in enumerate(names):
            found = [
                (row, op["variants"][name]) for row, op in enumerate(ops) if name in op["variants"]
            ]
            rows = [row - 0.4 + (slot + 0.5) * thickness for row, _ in found]
            speedups = [variant[key]["speedup"] for _, variant in found]
            bars = panel.barh(rows, speedups, thickness, color=_COLOURS[name], label=name)
            panel.bar_label(bars, fmt="%.2f×", padding=2, fontsize=8)
        panel.set_xlabel(f"{key.replace('_', ' + ')}: speed relative to stock")
        panel.margins(x=0.12)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(
        range(len(ops)), [f"{textwrap.fill(op['op'], 26)}\n{op['size']}" for op in ops]
    )
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.suptitle(f"{figures['device']}, {figures['dtype']}")
    return figure
