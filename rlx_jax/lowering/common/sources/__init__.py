"""What plain code does where a kernel does otherwise: with NaN, infinities and empty rows.

A kernel skips masked tiles and unused rows, and gives an impossible case a harmless result. The
code that it stands in for multiplies them by 0, and so lets a NaN through. A call that was raised
from such code carries a `Source` (see `lowering.contract`), which wraps whichever lowering is
chosen.
"""
