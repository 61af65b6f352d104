"""An ordinary script means on N real processes, and after a kill, what it means in plain PyTorch on one."""

import json
from collections import ChainMap

import pytest
import torch
from faults import REFUSED
from habits import HABITS, Plain
from helpers import checkpoint_steps, logged, results, run_in_groups
from loop_jobs import BITWISE
from rules_on_processes import RULES
from safetensors import safe_open
from safetensors.torch import load_file

every_size = pytest.mark.parametrize(
    "size", [1, *(pytest.param(size, marks=pytest.mark.slow) for size in (2, 3))], indirect=True
)
every_habit = pytest.mark.parametrize("name", HABITS)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    run_in_groups("core/loop_jobs", root := tmp_path_factory.mktemp("loops"), (3, 2, 1))
    return root


@pytest.fixture(scope="module")
def size(request, root):
    if request.param > 1:
        run_in_groups("core/loop_jobs:every_habit", root, [request.param])
    return request.param


def weights(root, size, name, variant):
    """As the last process's script has them after its loop."""
    return torch.load(root / str(size) / f"{name}-{variant}.pt")


@every_size
@every_habit
def test_it_means_what_it_means_in_plain_pytorch(root, name, size):
    habit, plain = HABITS[name], Plain()
    expected = habit(lambda **_: plain).state_dict() if habit.as_plain else weights(root, 1, name, "whole")
    for variant in ["whole", "passes"][: 1 + habit.several_passes]:
        folder = root / str(size) / name / variant / "0"
        assert results(folder)["world_size"] == size
        for found in weights(root, size, name, variant), load_file(folder / "model.safetensors"):
            torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=2e-5)
        if habit.as_plain:
            assert results(folder)["steps"] == plain.updates
            scores = [row for row in logged(folder) if "split" in row]
            assert len(scores) == len(plain.logged)
            for row, values in zip(scores, plain.logged):
                assert {key: row[key] for key in values} == pytest.approx(values, rel=1e-4)
            assert results(folder)["scores"] == pytest.approx(dict(ChainMap(*plain.logged[::-1])), rel=1e-4)


@every_size
@every_habit
@pytest.mark.parametrize(("variant", "steps"), [("within", [6]), ("between", [4, 6])])
def test_a_resumed_run_has_the_bytes_and_the_log_of_a_whole_one(root, name, size, variant, steps):
    resumed, whole = (root / str(size) / name / each / "0" for each in (variant, "whole"))
    assert results(resumed)["resumed_from_step"] in steps
    for file in "model.safetensors", "metrics.jsonl":
        assert (resumed / file).read_bytes() == (whole / file).read_bytes()


@pytest.mark.parametrize("name", [habit.__name__ for habit in BITWISE])
def test_bitwise_gives_the_same_bytes_at_any_size_and_across_sizes(root, name):
    folders = [root / str(size) / name / "bitwise/0" for size in (1, 2, 3)] + [root / name / "moved/0"]
    assert [results(each)["world_size"] for each in folders] == [1, 2, 3, 1]
    assert results(folders[-1])["resumed_from_step"] == 6
    for file in "model.safetensors", "metrics.jsonl":
        assert len({(each / file).read_bytes() for each in folders}) == 1
    if name in HABITS:
        torch.testing.assert_close(weights(root, 3, name, "bitwise"), weights(root, 1, name, "whole"))


def test_batchnorm_under_checkpointing_counts_as_on_one_process(root):
    alone, shared = (weights(root, size, "checkpointed_batchnorm", "passes") for size in (1, 2))
    assert alone["1.num_batches_tracked"] == 9 * 2 * 2
    torch.testing.assert_close(shared, alone, rtol=1e-3, atol=1e-4)


@every_size
def test_the_log_has_the_rates_that_were_used_and_the_best_weights_the_best_score(root, size):
    rows = logged(root / str(size) / "adding_a_parameter_group/within/0")
    assert [row["lr"] for row in rows] == pytest.approx([0.24, 0.192, 0.1536])
    assert [row.get("lr_2") for row in rows] == [None, 0.1, 0.1]
    folder = root / str(size) / "plateau_and_early_stopping/between/0"
    best = min((row for row in logged(folder) if "split" in row), key=lambda row: row["loss"])
    assert int(safe_open(folder / "best.safetensors", "pt").metadata()["step"]) == best["step"]
    assert best["step"] == results(folder)["best_step"] < results(folder)["steps"]
    assert results(folder)["optimizers"][0]["type"] == "SGD"


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_be_wrong_is_refused_on_each_process(root, name):
    for rank in 0, 1:
        assert REFUSED[name].__doc__ in json.loads((root / f"2/report-{rank}.json").read_text())[name]
    folder = root / "2" / name / "0"
    assert not (folder / "results.json").exists()
    saved = [4, 8, 12] if name.endswith("and_checkpoint") else []
    assert checkpoint_steps(folder) == ([4] if "step 8" in REFUSED[name].__doc__ else saved)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("name", RULES)
def test_the_rules_hold_on_processes(root, name, size):
    for rank in range(size):
        outcome = (root / str(size) / "rules" / f"{name}-{rank}.txt").read_text()
        assert outcome == "ok", outcome
