import gc
import os
import tempfile

import pytest

# Before anything imports torch: these tests are about CPUs, and test_gpu.py restores the GPUs for its launches.
os.environ["GPUS_FOR_TESTS"] = os.environ.get("CUDA_VISIBLE_DEVICES", "all")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side

pytest.register_assert_rewrite("helpers")


@pytest.fixture(scope="session", autouse=True)
def private_caches():
    gc.freeze()  # each run searches the live objects, and by now those of the imports are many
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("DDP_RECIPES_CACHE", f"{folder}/cache")
        patch.setenv("HF_HOME", f"{folder}/huggingface")  # also hides the developer's `accelerate config`
        yield
