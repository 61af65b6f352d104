"""A job that fails or hangs ends, and names the real cause once."""

import os
import sys
from pathlib import Path

import pytest
from helpers import ROOT, launch_command, run

pytestmark = [pytest.mark.slow, pytest.mark.alone]


@pytest.mark.parametrize(
    ("fault", "processes", "causes"),
    [
        ("exception", 3, ["ValueError: a bad sample"]),
        ("late exception", 2, ["ValueError: a bad sample"]),
        ("skip", 3, ["process 2 skipped its backward pass"]),
        ("loader", 3, ["is waiting for its data set", "the line that hangs", "Process 0, ", "Process 2, "]),
        ("signal", 2, ["a stop could not be honoured", "the line that hangs"]),
        ("signal", 1, ["a stop could not be honoured", "the line that hangs"]),
        ("slow", 2, ["the line that hangs", "accelerator.backward(loss)"]),
        ("break", 2, ["process 1 left the loop over the batches"]),
        ("break before the batches", 2, ["process 1 left the loop over the epochs"]),
        ("break after the batches", 2, ["a `break` out of the loop over the epochs"]),
        ("break, and wait", 2, ["process 1 left the loop over the epochs"]),
        ("mismatch", 2, ["not making the same calls", "accelerator.wait_for_everyone()"]),
    ],
)
def test_the_cause_is_named_once(tmp_path, fault, processes, causes):
    command = launch_command(processes, ROOT / "tests/core/stuck.py", Path(fault), tmp_path / "run")
    status = 143 if fault == "slow" else 1  # there the launcher has got the signal
    output = run(command, tmp_path / "log", status, env=os.environ | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "15"})
    assert all(cause in output for cause in causes), output
    assert fault.startswith("break") or "left the loop" not in output, output
    # The launcher of a single process quotes its output once more.
    ours = output.split("RuntimeError: ")[0] if processes == 1 else output
    assert ours.count("ERROR: ") <= 1 and ("lost contact" in output) == (fault in ("loader", "mismatch")), output


def test_a_signal_does_not_turn_a_failure_into_a_stop(tmp_path):
    command = [sys.executable, ROOT / "tests/core/stuck.py", "exception, then signal", tmp_path / "run"]
    output = run(command, tmp_path / "log", 1)
    assert "ValueError: a bad sample" in output
    assert "Stopped after" not in output
