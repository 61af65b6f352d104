"""The CUDA and NCCL branches, with real values, on one and two pretended GPUs."""

import pytest
from gpu_jobs import QUICK, RECIPES, SLOW
from helpers import run_in_groups, script
from made_data import class_folders

SIZES = 1, 2


@pytest.fixture(scope="module")
def pretence(tmp_path_factory):
    """Why the pretence does not work, if it does not."""
    try:
        run_in_groups("pretend/gpu_jobs:the_pretence_itself", tmp_path_factory.mktemp("pretence"), [2])
    except AssertionError as error:
        return f"this torch has broken tests/pretend, with none of ddp-recipes' code involved:\n{error}"


def test_the_pretence_works_with_this_torch(pretence):
    assert not pretence


def ran(function, sizes, pretence, factory):
    if pretence:
        pytest.skip(pretence.splitlines()[0])
    class_folders((root := factory.mktemp(function)) / "photos", each=6)
    run_in_groups(f"pretend/gpu_jobs:{function}", root, sizes)
    return root


@pytest.fixture(scope="module")
def quick(pretence, tmp_path_factory):
    return ran("quick", SIZES, pretence, tmp_path_factory)


@pytest.fixture(scope="module")
def slow(pretence, tmp_path_factory):
    return ran("slow", SIZES, pretence, tmp_path_factory)


def assert_ok(root, name, size):
    for rank in range(size):
        outcome = (root / str(size) / f"{name}-{rank}.txt").read_text()
        assert outcome == "ok", outcome


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", QUICK)
def test_a_script_of_ones_own(quick, name, size):
    assert_ok(quick, name, size)


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", SLOW)
def test_the_shipped_scripts(slow, name, size):
    assert_ok(slow, name, size)


@pytest.mark.slow
def test_bitwise_gives_the_same_file_on_one_and_two(slow):
    assert len({(slow / str(size) / "bitwise/whole/model.safetensors").read_bytes() for size in SIZES}) == 1


def test_every_recipe_is_among_them():
    assert all(set(recipes.split()) == set(script(name).RECIPES) for name, recipes in RECIPES.items())
