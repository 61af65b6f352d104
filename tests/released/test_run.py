"""Scripts written for `Run`, on real processes."""

import json

import gan
import pytest
import torch
from helpers import logged, results, run_in_groups, weight_gap
from run_jobs import BITWISE, RELAYED
from safetensors.torch import load_file

from common.data import Data
from common.sampling import StepSampler

pytestmark = pytest.mark.slow
every_size = pytest.mark.parametrize("size", [1, 2, 3])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    run_in_groups("released/run_jobs", root := tmp_path_factory.mktemp("own"), (3, 2, 1, 4))
    return root


def reports(root, size):
    return [json.loads((root / str(size) / f"report-{rank}.json").read_text()) for rank in range(size)]


def outcome(folder):
    return [(folder / name).read_bytes() for name in ("model.safetensors", "metrics.jsonl")]


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("name", BITWISE)
def test_bitwise_gives_the_same_file(root, name, size):
    ours, alone = (root / str(n) / f"bitwise-{name}" for n in (size, 1))
    assert (results(ours)["world_size"], results(alone)["world_size"]) == (size, 1)
    assert outcome(ours)[0] == outcome(alone)[0]
    assert [row["loss"] for row in logged(ours)] == pytest.approx([row["loss"] for row in logged(alone)], rel=1e-6)


@pytest.mark.parametrize("name", RELAYED)
def test_bitwise_survives_a_resume_at_another_size(root, name):
    assert results(relayed := root / "2" / f"relayed-{name}")["resumed_from_step"] == RELAYED[name]
    assert outcome(relayed)[0] == outcome(root / "1" / f"bitwise-{name}")[0]


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("name", ["own", "per-batch", "drawn", "gan"])
def test_the_result_is_that_of_one_process_whatever_the_workers(root, name, size):
    ours, alone = root / str(size) / name, root / "1" / name
    assert results(ours)["world_size"] == size and weight_gap(ours, alone) < 1e-4
    for row, expected in zip(logged(ours), logged(alone), strict=True):
        assert row.pop("split", 0) == expected.pop("split", 0) and row == pytest.approx(expected, rel=1e-3)


@every_size
@pytest.mark.parametrize(("name", "step"), [("own", 6), ("per-batch", 4), ("drawn", 6), ("gan", 6)])
def test_all_state_resumes_exactly(root, name, step, size):
    resumed = root / str(size) / f"{name}-resumed"
    assert results(resumed)["resumed_from_step"] == step and outcome(resumed) == outcome(root / str(size) / name)


@every_size
def test_the_loop_body_runs_once_a_pass_with_plain_pytorchs_rates_and_no_empty_batch(root, size):
    optimizer = torch.optim.AdamW([{"params": [torch.zeros(1)]}, {"params": [torch.zeros(1)]}])
    scheduler, rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, [3e-4, 3e-2], total_steps=12), []
    for _ in range(12):
        rates.append(scheduler.get_last_lr())
        optimizer.step()
        scheduler.step()
    for report in reports(root, size):
        assert [entry[1:] for entry in report["whole"]] == rates and report["resumed"] == report["whole"][6:]
        assert min(entry[0] for entry in report["whole"]) > 0
    scores = results(root / str(size) / "own-resumed")["validation"]
    assert [scores[name] for name in ("samples", "opened", "updates", "closed")] == [7, 3, 12, 3]


def test_the_saved_weights_are_the_emas_with_their_ties(root):
    saved, live = (
        load_file(root / "3/own" / folder / "model.safetensors") for folder in ("", "checkpoints/step-00000012")
    )
    assert saved.keys() == live.keys() and saved["head.weight"].equal(saved["embedding.weight"])
    steps = [load_file(path)["rare"] for path in (root / "3/own").glob("checkpoints/*/model.safetensors")]
    torch.testing.assert_close(saved["rare"], torch.stack(steps).mean(0))
    assert not saved["rare"].equal(live["rare"]) and saved["unused.weight"].allclose(live["unused.weight"])


def test_a_ported_gan_matches_the_plain_program_on_the_same_batches(root):
    split = Data.from_datasets(gan.parse_args([]), gan.Ring()).train
    epochs = [[split.__getitems__(keys) for keys in StepSampler(50, 16, seed=0, first_step=4 * n)] for n in range(4)]
    torch.testing.assert_close(load_file(root / "1/gan/model.safetensors"), dict(gan.plain(epochs).state_dict()))
    assert "validation" not in results(root / "1/gan") and "critic" in logged(root / "1/gan")[0]


@pytest.mark.parametrize("size", [2, 3])
def test_what_would_depend_on_the_processes_is_refused_on_each(root, size):
    for report in reports(root, size):
        assert "stepped before a later backward" in report["alternating"] and "add_sums" in report["unshared"]
        assert "zero_grad threw away" in report["wiped"]
