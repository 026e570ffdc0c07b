"""A tuning file as release a3c3b68 wrote it. Every timing in it must still decide its call."""

import json
from pathlib import Path

import jax
import pytest
from released_programs import PROGRAMS, trained

import rlx_jax as rlx
from rlx_jax.policy import measurements, tuning_file
from rlx_jax.policy.configs import Config
from rlx_jax.policy.targets import named_target

STORED = (Path(__file__).parent / "data" / "tuning_released.json").read_text()
DEVICES = {"cpu": "CPU, 2 cores", "h100": "NVIDIA H100 80GB HBM3"}


@pytest.fixture
def file(tmp_path, monkeypatch):
    """The file, as if this machine and this JAX had written it."""
    path = tmp_path / "tuning.json"
    cores = f"{named_target('cpu').cores} cores"
    path.write_text(STORED.replace("0.12.1", jax.__version__).replace("2 cores", cores))
    monkeypatch.setenv("RLX_TUNING_FILE", str(path))
    return path


def assert_every_timing_is_used(device):
    reasons = {
        (entry.role, entry.backend, entry.reason)
        for f, operands in PROGRAMS.values()
        for entry in rlx.explain(trained(f), *operands, device=device)
        if entry.reason.startswith("tuned:")
    }
    for call, stored in json.loads(STORED)["devices"][DEVICES[device]]["0.12.1"].items():
        took = f"took {stored['seconds'] * 1e3:.3g} ms"
        scale = f"×{stored['block_scale']:g}" if stored["block_scale"] != 1 else ""
        assert any(
            (role, backend) == (call.split()[1], stored["backend"]) and took in why and scale in why
            for role, backend, why in reasons
        ), call


@pytest.mark.parametrize("device", ["cpu", pytest.param("h100", marks=pytest.mark.triton)])
def test_every_timing_is_used(file, device):
    assert_every_timing_is_used(device)


def test_every_timing_survives_a_rewrite_in_the_newest_format(file):
    before = tuning_file.read(file)
    assert len(before) == STORED.count('"backend"')
    added = tuning_file.Measurement("common", Config(), 1e-3, 1e-3)
    measurements.record(named_target("t4"), {"a call": added})
    assert json.loads(file.read_text())["format"] == tuning_file.FORMAT
    assert tuning_file.read(file) == before | {("Tesla T4", jax.__version__, "a call"): added}
