"""A few generated loops. `make faults` runs any number."""

import sys
from pathlib import Path

import pytest
from helpers import run

HERE = Path(__file__).parent


def test_they_give_what_plain_pytorch_gives_at_any_size_and_after_a_kill(tmp_path):
    assert "3 loops, 0 mismatches, 0 false stops" in run([sys.executable, HERE / "compare.py", "3"], tmp_path / "log")


@pytest.mark.slow
def test_verify_passes_sound_ones_and_fails_planted_faults(tmp_path):
    output = run([sys.executable, HERE / "verify_many.py", "8"], tmp_path / "log", cwd=tmp_path)
    assert "8 loops: 0 wrong ones passed, and 0 sound ones failed" in output


@pytest.mark.slow
def test_verify_passes_a_last_loss_that_padding_makes_the_same_on_all_ranks(tmp_path):
    output = run([sys.executable, HERE / "verify_many.py", "1", "62"], tmp_path / "log", cwd=tmp_path)
    assert "seed 62, sound: passed" in output
