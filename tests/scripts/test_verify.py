"""verify.py passes what is right, and says what differs in what is not."""

import sys

import pytest
from helpers import ROOT, run, script_file, words

pytestmark = pytest.mark.slow

TINY = "--data synthetic --limit-train 40 --limit-eval 9 --global-batch-size 12 --epochs 2"
SHIPPED = {
    "template": "--epochs 2 --global-batch-size 512",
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
    assert verify(tmp_path, 0, script_file(name), SHIPPED[name]).count("holds") == 3


@pytest.mark.parametrize("features", ["none noise", "dropout noise", "islice"])
def test_a_sound_script_passes(tmp_path, features):
    assert verify(tmp_path, 0, ROOT / "tests/scripts/flawed.py", features).count("holds") == 3


def test_the_verdict_says_what_batchnorm_sees(tmp_path):
    output = verify(tmp_path, 0, script_file("cifar100"), TINY, "--recipe fast --image-size 16")
    assert "12 on 1, 6 on 2, 4 on 3 processes" in output


def test_a_score_of_one_share_in_a_text_file_fails_and_the_file_is_put_back(tmp_path):
    (tmp_path / "score.txt").write_text("mine")
    command = [sys.executable, *words(script_file("verify"), ROOT / "tests/scripts/flawed.py", "written")]
    assert "nothing was gathered" in run(command, tmp_path / "log", 1, cwd=tmp_path)
    assert (tmp_path / "score.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("fault", "failing", "evidence"),
    [
        ("counter", "bytes after a kill", "hidden"),
        ("variable", "bytes after a kill", "in the last checkpoint, tally[2] is 1 unbroken, and 2 resumed"),
        ("sum", "result on 1, 2 and 3", "in step 1, the gradient of"),
        ("sum bitwise", "result on 1, 2 and 3", "in step 1, the gradient of"),
        ("sum dropout", "result on 1, 2 and 3", "in step 1, the gradient of"),
        ("contrastive bitwise", "result on 1, 2 and 3", "in step 1, the gradient of"),
        ("pairs bitwise", "result on 1, 2 and 3", "out of range"),
        ("printed", "result on 1, 2 and 3", "nothing was gathered"),
        ("contrastive", "result on 1, 2 and 3", "in step 1, the gradient of"),
        ("contrastive thirds", "result on 1, 2 and 3", "in step 1, the gradient of"),
        ("average thirds", "result on 1, 2 and 3", "in the end, 0.weight differs"),
        ("average halves", "result on 1, 2 and 3", "On one process, in micro-batches: in the end, 0.weight differs"),
        ("generator", "result on 1, 2 and 3", "the gradient of"),
        ("schedule", "result on 1, 2 and 3", "in step 10, the learning rate is"),
        ("collate", "result on 1, 2 and 3", "the gradient of"),
        ("reduced_twice", "result on 1, 2 and 3", "the logged rows is 64 on one process, and 128 on 2"),
        ("own_file", "bytes after a kill", "in the end, 0.weight has other bytes"),
        ("after_loop", "weights when the finished run", "NameError"),
        ("early_draw", "result on 1, 2 and 3", "nder bitwise"),
    ],
)
def test_a_flaw_fails_with_what_proves_it(tmp_path, fault, failing, evidence):
    output = verify(tmp_path, 1, ROOT / "tests/scripts/flawed.py", fault)
    assert evidence in output.partition(f"FAILS  the same {failing}")[2], output


def test_timings_a_tracker_and_the_latest_loss_are_no_faults_and_other_files_are_named(tmp_path):
    command = [sys.executable, *words(script_file("verify"), ROOT / "tests/scripts/flawed.py", "reporting")]
    (tmp_path / "old").mkdir()
    for path in (old := [tmp_path / name for name in ("old.pt", "old.safetensors", "old/a.txt")]):
        path.write_text("mine")
    output = run(command, tmp_path / "log", cwd=tmp_path)
    assert [path.read_text() for path in old] == ["mine"] * 3
    assert output.count("holds") == 3 and "outside its trial folders: mine.pt" in output
    assert "covers what the run logs and saves" in output


def test_one_epoch_leaves_the_kills_unchecked(tmp_path):
    output = verify(tmp_path, 1, script_file("template"), "--epochs 1 --global-batch-size 1024")
    assert "UNCHECKED  the same bytes after a kill" in output


@pytest.mark.alone
@pytest.mark.parametrize(
    ("fault", "shown"), [("crash", ["ZeroDivisionError", "flawed.py"]), ("hang", ["hung", "Rank 2", "flawed.py"])]
)
def test_a_crash_shows_its_traceback_and_a_hang_its_stacks(tmp_path, fault, shown):
    output = verify(tmp_path, 1, "--patience 15", ROOT / "tests/scripts/flawed.py", fault)
    assert all(each in output for each in shown), output


@pytest.mark.parametrize(
    ("fault", "cause"), [("set_in_data", "hold different data"), ("set_in_loop", "the gradient of")]
)
def test_an_order_that_follows_the_hash_seed_fails(tmp_path, fault, cause):
    output = verify(tmp_path, 1, ROOT / "tests/scripts/flawed.py", fault)
    assert "FAILS  the same result on 1, 2 and 3" in output and cause in output
