"""`rlx-jax checkup`, on the CPU."""

import json
import os
import time

import pytest

from rlx_jax.bench import checkup
from rlx_jax.bench.checkup import tasks, workers
from rlx_jax.bench.checkup.workers import Task, Worker, run_all
from rlx_jax.bench.specs import SPECS
from rlx_jax.cli import main


@pytest.mark.extended
def test_one_file_holds_every_phase(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RLX_TUNING_FILE", str(tmp_path / "tuning.json"))
    assert main(["checkup", "rope", "--small", "-o", str(tmp_path / "out.json")]) == 0
    found = json.loads((tmp_path / "out.json").read_text())
    assert {outcome["status"] for outcome in found["conformance"]} == {"ok"}
    assert found["speed"][0]["variants"].keys() >= {"native", "common", "stock"}
    assert found["tuning"][0]["choices"]
    assert (tmp_path / "tuning.json").exists()
    assert "send that file back" in capsys.readouterr().out


def test_a_task_that_raises_crashes_or_hangs_stops_no_other(monkeypatch):
    monkeypatch.setattr(workers, "LONGEST", 0.5)
    worker, outcomes, later = Worker(), [], time.monotonic() + 600
    plan = [
        Task("raises", int, ("x",)),
        Task("crashes", os._exit, (1,)),
        Task("hangs", time.sleep, (60,)),
        Task("works", dict, ({"status": "ok"},)),
    ]
    run_all(plan, [worker], later, later, outcomes.append)
    run_all(plan[:1], [worker], 0, later, outcomes.append)
    worker.close()
    assert [o["status"] for o in outcomes] == ["failed"] * 3 + ["ok", "not reached"]
    for outcome, word in zip(outcomes, ("ValueError", "crashed", "not ended"), strict=False):
        assert word in outcome["error"]


def test_a_wrong_result_fails_and_is_not_tuned(monkeypatch):
    assert tasks.conform("resize_nearest_2x", "xla_cpu", "small")["status"] == "ok"
    assert tasks.conform("resize_nearest_2x", "mosaic_tpu", "small")["status"] == "declined"
    spec = SPECS["resize_nearest_2x"]
    ours, reference = spec.functions("small")
    monkeypatch.setattr(type(spec), "functions", lambda *_: (lambda x: ours(x) * 1.01, reference))
    outcome = tasks.conform("resize_nearest_2x", "xla_cpu", "small")
    assert outcome["status"] == "failed"
    found = {
        "device": {"natives": {"resize_nearest_2x": ["xla_cpu"], "rope": ["llvm"]}},
        "conformance": [outcome | {"name": "resize_nearest_2x, xla_cpu, small"}],
    }
    assert [task.name for task in checkup._plan("tuning", found, True, with_steps=True)] == ["rope"]
