"""--bitwise in the shipped scripts, on 1 to 4 real processes."""

import pytest
from bitwise_jobs import BITWISE
from helpers import logged, results, run_in_groups

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    run_in_groups("scripts/bitwise_jobs", root := tmp_path_factory.mktemp("bitwise"), (3, 2, 1, 4))
    return root


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("name", BITWISE)
def test_it_gives_the_same_file(root, name, size):
    ours, alone = root / str(size) / name, root / "1" / name
    assert (results(ours)["world_size"], results(alone)["world_size"]) == (size, 1)
    assert weights(ours) == weights(alone)
    assert [row["loss"] for row in logged(ours)] == pytest.approx([row["loss"] for row in logged(alone)], rel=1e-6)


def test_it_survives_a_resume_at_another_size(root):
    assert results(root / "2/relayed")["resumed_from_step"] == 1
    assert weights(root / "2/relayed") == weights(root / "1/cifar100")
