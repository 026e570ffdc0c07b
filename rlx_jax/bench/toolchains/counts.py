"""What a compiled GPU program launches and moves, and how often it makes the host wait."""

import collections
import math
import re

_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?(%\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)$", re.MULTILINE)
_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) \(.*?^}", re.MULTILINE | re.DOTALL)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


def count(hlo: str) -> dict[str, int]:
    """Returns the "launches", "moved_bytes" and "host_syncs" of one run of optimised HLO.

    A launch is charged the whole of its operands and results, once. So tiles that a kernel reads
    again do not count, and neither is an operand discounted of which it reads only a slice.
    """
    found = list(_COMPUTATION.finditer(hlo))
    bodies = {match[2]: match[0] for match in found}
    counts = _walk(bodies, next(match[2] for match in found if match[1]))
    return {key: counts[key] for key in ("launches", "moved_bytes", "host_syncs")}


def _bytes(types: str) -> list[int]:
    """Returns the size of each array in an HLO type."""
    arrays = _ARRAY.findall(types)
    return [int(bits or 8) * math.prod(map(int, re.findall(r"\d+", s))) // 8 for bits, s in arrays]


def _walk(bodies: dict[str, str], name: str) -> collections.Counter[str]:
    counts, sizes = collections.Counter[str](), {}
    for result, types, opcode, operands, rest in _INSTRUCTION.findall(bodies[name]):
        arrays = _bytes(types)
        # A library's last result is its workspace, which XLA sizes for the worst case.
        has_workspace = re.search(r'custom_call_target="__cu', rest) and len(arrays) > 1
        sizes[result] = sum(arrays[:-1] if has_workspace else arrays)
        if opcode in ("while", "conditional", "call"):
            # Unless XLA knows a loop's trip count, the host reads its condition at every turn. Such
            # a loop counts as one turn here, and a conditional as all of its branches.
            trips = re.search(r'"known_trip_count":{"n":"(\d+)"', rest)
            counts["host_syncs"] += opcode != "call" and not trips
            called = re.sub(r"condition=%[\w.-]+", "", rest)
            for body in filter(bodies.__contains__, re.findall(r"%[\w.-]+", called)):
                inner = _walk(bodies, body)
                counts.update({key: n * int(trips[1] if trips else 1) for key, n in inner.items()})
        elif opcode not in _FREE and not opcode.endswith("-done"):
            counts["launches"] += 1
            counts["moved_bytes"] += sum(
                sizes[x] for x in [result, *re.findall(r"%[\w.-]+", operands)]
            )
    return counts
