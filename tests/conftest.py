import os
import tempfile

import pytest

# Before anything imports torch: these tests are about CPUs, and test_gpu.py restores the GPUs for its launches.
os.environ["GPUS_FOR_TESTS"] = os.environ.get("CUDA_VISIBLE_DEVICES", "all")
os.environ["CUDA_VISIBLE_DEVICES"] = ""

pytest.register_assert_rewrite("helpers")


@pytest.fixture(scope="session", autouse=True)
def private_caches():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("DDP_RECIPES_CACHE", f"{folder}/cache")
        patch.setenv("HF_HOME", f"{folder}/huggingface")  # also hides the developer's `accelerate config`
        yield
