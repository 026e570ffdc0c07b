"""`rlx-jax checkup`: conformance, speed and tuning on this device, in one file."""

import argparse
import collections
import json

from rlx_jax.atomic_write import atomic_write
from rlx_jax.bench.checkup import PHASES, Checkup, check_up
from rlx_jax.bench.checkup.workers import Outcome
from rlx_jax.cli import output


def run(options: argparse.Namespace) -> int:
    """Returns 1 if anything failed."""

    def report(found: Checkup, outcome: Outcome) -> None:
        # The file is written after every task, so an interrupted run keeps what it has found.
        with atomic_write(options.output) as file:
            file.write(json.dumps(found, indent=1).encode())
        if outcome["status"] != "not reached":
            print(f"{outcome['status']:>8}  {outcome['name']}", flush=True)

    found = check_up(options.ops, minutes=options.minutes, small=options.small, report=report)
    _show(found)
    print(f"Everything is in {options.output}. Please send that file back.")
    return int(any(o["status"] == "failed" for phase in PHASES for o in found[phase]))


def _speeds(outcome: Outcome) -> str:
    def one(name: str, variant: Outcome) -> str:
        label = variant["backend"] if name == "native" else name
        return f"{label} {variant['forward_backward']['speedup']:.2f}×"

    return ", ".join(one(*pair) for pair in outcome["variants"].items() if pair[0] != "stock")


def _show(found: Checkup) -> None:
    screen, device = output.console(), found["device"]
    versions = ", ".join(f"{name} {version}" for name, version in device["versions"].items())
    screen.print(f"\n{device['device']}; {device['dtype']}; {versions}\n")
    for name, reason in device["absent_backends"].items():
        screen.print(f"{name}: {reason}")
    steps, ops = ([o for o in found[key] if o["status"] == "ok"] for key in ("steps", "speed"))
    rows = [[f"{o['name']} step", str(o["size"]), f"default {o['speedup']:.2f}×"] for o in steps]
    rows += [[o["name"], o["size"], _speeds(o)] for o in ops]
    screen.print(output.table("Forward + backward, relative to stock", ["", "size", "speed"], rows))
    if device["platform"] == "cuda":
        goals = found["goals"]
        rows = [
            [g["name"], f"{g['value']:.2f}", str(g["goal"]), "yes" if g["met"] else "no"]
            for g in goals
        ]
        screen.print(
            output.table("Goals, as set for an H100", ["", "measured", "goal", "met"], rows)
        )
    for phase in PHASES:
        counts = collections.Counter(outcome["status"] for outcome in found[phase])
        screen.print(
            f"{phase}: {', '.join(f'{n} {status}' for status, n in counts.items()) or '-'}"
        )
        for failed in (outcome for outcome in found[phase] if outcome["status"] == "failed"):
            screen.print(
                f"  FAILED {failed['name']}: {failed['error'].splitlines()[0]}", style="red"
            )
    if any(outcome["status"] == "not reached" for phase in PHASES for outcome in found[phase]):
        screen.print("The time ran out for some tasks. Pass more --minutes, or name the ops.")
