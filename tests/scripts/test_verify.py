"""verify.py passes what is right, and names the kind of what is not."""

import sys

import pytest
from helpers import ROOT, run, script_file, words

pytestmark = pytest.mark.slow

TINY = "--data synthetic --limit-train 40 --limit-eval 9 --global-batch-size 12 --epochs 2"
SHIPPED = {
    "template": "--epochs 1",
    "regression": TINY,
    "fashion_mnist": f"{TINY} --flip",
    "segmentation": f"{TINY} --image-size 16",
    "cifar100": f"{TINY} --recipe fast --image-size 16 --bitwise --batch-size 4",
}


def verify(tmp_path, status, *command):
    output = run([sys.executable, *words(script_file("verify"), *command)], tmp_path / "log", status, cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["log"], "the script's real run is not touched"
    return output


@pytest.mark.parametrize("name", SHIPPED)
def test_our_scripts_pass(tmp_path, name):
    assert verify(tmp_path, 0, script_file(name), SHIPPED[name]).count("holds") == 2


def test_a_script_written_for_run_passes(tmp_path):
    assert verify(tmp_path, 0, ROOT / "common/_released/template.py", TINY).count("holds") == 2


def test_dropout_passes_under_bitwise(tmp_path):
    assert verify(tmp_path, 0, ROOT / "tests/scripts/flawed.py", "none").count("holds") == 2


@pytest.mark.parametrize(
    ("fault", "failing", "cause"),
    [
        ("counter", "bytes after a kill", "a plain variable"),
        ("sum", "result on 1 and 3", "a summed loss given as a mean"),
        ("contrastive", "result on 1 and 3", "a loss that compares samples"),
        ("generator", "result on 1 and 3", "a generator of its own"),
        ("dropout", "result on 1 and 3", "dropout or other random draws"),
        ("early_draw", "result on 1 and 3", "random draws that only some passes"),
    ],
)
def test_a_flaw_fails_with_its_cause_first(tmp_path, fault, failing, cause):
    output = verify(tmp_path, 1, ROOT / "tests/scripts/flawed.py", fault)
    assert f"FAILS  the same {failing}" in output and "0." in output
    assert cause in output.split("Likely cause")[1]
