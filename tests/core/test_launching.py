"""The scripts as users start them."""

import hashlib
import os
import pty
import shutil
import signal
import subprocess
import sys
import termios
import threading

import pytest
from accelerate.commands.config.config_args import load_config_from_file
from helpers import (
    CONFIGS,
    LAUNCH,
    ROOT,
    Job,
    checkpoint_steps,
    is_gone,
    launch_command,
    logged,
    refusal,
    results,
    run,
    script,
    script_file,
    train,
    wait_until,
    words,
)
from safetensors.torch import load_file

from common.accelerator.processes import machine
from common.accelerator.processes.machine import available_cores

ENDLESS = "--epochs 100000 --log-every 1"


@pytest.mark.parametrize("name", "cifar100 fashion_mnist segmentation regression predict doctor verify".split())
@pytest.mark.parametrize(("flag", "status"), [("--help", 0), ("--epoch=3", 2)])
def test_help_and_typos_are_answered_before_the_slow_imports(name, flag, status):
    done = subprocess.run([sys.executable, "-X", "importtime", script_file(name), flag], capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status and "usage:" in done.stdout + done.stderr
    assert "argparse" in imported and not imported & {"torch", "numpy", "accelerate"}


@pytest.mark.parametrize(
    ("flags", "rate"),
    [("", "reference: 0.001"), ("--data photos", "transfer: 0.0003"), ("--data photos --recipe=fast", "fast: 0.01")],
)
def test_help_shows_the_defaults_of_the_recipe_that_the_other_flags_choose(flags, rate, capsys):
    with pytest.raises(SystemExit, match="^0$"):
        script("cifar100").parse_args(["--help", *flags.split()])
    text = " ".join(capsys.readouterr().out.split())
    assert f"peak learning rate ({rate})" in text and "as it seems: sentinels," in text
    assert "(transfer: resnet50)" not in text


@pytest.mark.parametrize(
    ("name", "kind", "processes", "machines"),
    [
        ("cpu", "MULTI_GPU", 2, 1),
        ("single_gpu", "NO", 1, 1),
        ("multi_gpu", "MULTI_GPU", 2, 1),
        ("multi_node", "MULTI_GPU", 2, 2),
    ],
)
def test_accelerate_reads_the_configs(name, kind, processes, machines):
    config = load_config_from_file(str(CONFIGS / f"{name}.yaml"))
    assert (config.distributed_type, config.num_processes, config.num_machines) == (kind, processes, machines)


def test_asking_for_cpu_processes_the_way_that_gives_one_names_the_config(tmp_path):
    command = [*LAUNCH, *words("--cpu --num_processes 2", script_file("regression"))]
    output = run(command, tmp_path / "log", status=1, cwd=tmp_path)
    assert "accelerate_configs/cpu.yaml" in output and 'regression.py", line' not in output
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message", "starts"), [("--lr 1000", "is NaN or infinite at step", 1), ("--lr x", "invalid float", 0)]
)
def test_a_mistake_is_reported_once_and_not_trained_again(tmp_path, flags, message, starts):
    command = launch_command(2, "--max_restarts 2", script_file("regression"), flags, "--output-dir", tmp_path / "run")
    output = run(command, tmp_path / "log", status=1)
    assert (output.count(message), output.count("global batch")) == (1, starts), output


@pytest.mark.slow
def test_a_closed_output_and_a_signal_to_the_loader_workers_too_end_in_a_save(tmp_path):
    command = [sys.executable, *words(script_file("regression"), ENDLESS, "--workers 1 --output-dir", tmp_path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as job:
        try:
            job.stdout.readline()
            job.stdout.close()
            wait_until(lambda: len(checkpoint_steps(tmp_path)) > 1 or job.poll() is not None)
        finally:
            os.killpg(job.pid, signal.SIGTERM)
        assert (job.stderr.read(), job.wait()) == (b"", 75)
    assert checkpoint_steps(tmp_path)[-1] == logged(tmp_path)[-1]["step"]


def test_independent_copies_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert "independent copies" in refusal(train, "regression", tmp_path)


def test_one_process_on_a_terminal_uses_every_core_draws_a_bar_and_saves_on_ctrl_c(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 140))
    command = launch_command(1, script_file("regression"), ENDLESS, "--output-dir", tmp_path)
    with subprocess.Popen(command, stdout=theirs, env=environment, start_new_session=True) as launcher:
        os.close(theirs)
        screen = b""
        try:
            while b"samples/s]" not in screen:
                screen += os.read(ours, 4096)
        finally:
            os.killpg(launcher.pid, signal.SIGINT)
        while b"Stopped and saved" not in screen:
            screen += os.read(ours, 4096)
    assert f"threads: {available_cores()}".encode() in screen and b"%|" in screen
    assert launcher.returncode != 0 and checkpoint_steps(tmp_path)[-1] == logged(tmp_path)[-1]["step"]


@pytest.mark.slow
@pytest.mark.alone
def test_every_way_of_stopping_saves_one_step_and_the_next_start_goes_on_from_it(tmp_path):
    folder, step = tmp_path / "run", 0
    command = launch_command(2, script_file("regression"), ENDLESS, "--checkpoint-period 1000 --output-dir", folder)
    ways = [
        ("launcher", signal.SIGTERM),
        ("worker", signal.SIGUSR1),
        ("launcher", signal.SIGHUP),
        ("launcher", signal.SIGKILL),
    ]
    for target, number in ways:
        with Job(command, tmp_path / "log") as job:
            job.wait_for(f"resuming from step {step}" if step else "global batch")
            # A run that was stopped at an epoch's end begins by evaluating, and could stop again on the same step.
            wait_until(lambda step=step: f'"step": {step + 1},' in (folder / "metrics.jsonl").read_text())
            if not step:
                assert "in use by another job" in refusal(train, "regression", folder, ENDLESS)
            (job.process if target == "launcher" else job.workers()[-1]).send_signal(number)
            assert job.finish(60) != 0
            wait_until(lambda job=job: all(map(is_gone, job.workers())), 30)
        assert checkpoint_steps(folder)[-1] > step
        step = checkpoint_steps(folder)[-1]
        assert f"Stopped and saved at step {step}." in job.output
    assert [row["step"] for row in logged(folder) if "split" not in row] == list(range(1, step + 1))


@pytest.mark.slow
def test_a_few_random_kills_lose_nothing(tmp_path):
    command = [
        sys.executable,
        *words(ROOT / "benchmarks" / "faults.py", "--kills 3 --scripts own_loop --seed 1 --warm"),
    ]
    assert "3 kills" in (output := run(command, tmp_path / "log")) and "0 runs lost or changed" in output


@pytest.mark.slow
def test_bf16_and_inductor_compile_once_and_save_plain_weights(tmp_path):
    flags = (
        "--data synthetic --limit-train 200 --limit-eval 50 --epochs 2 --lr 0.1 --global-batch-size 64 --batch-size 16"
    )
    launcher = "--mixed_precision bf16 --dynamo_backend inductor"
    command = launch_command(2, launcher, script_file("fashion_mnist"), flags, "--output-dir", tmp_path / "run")
    output = run(command, tmp_path / "log", env=os.environ | {"TORCH_LOGS": "recompiles,graph_code"})
    assert "TRACED GRAPH" in output and "Recompiling" not in output
    outcome, plain = results(tmp_path / "run"), train("fashion_mnist", tmp_path / "plain", flags)
    assert (outcome["world_size"], outcome["mixed_precision"]) == (2, "bf16")
    assert 1e-7 < abs(outcome["test"]["loss"] - plain["test"]["loss"]) < 0.02
    assert (
        load_file(tmp_path / "run/model.safetensors").keys() == load_file(tmp_path / "plain/model.safetensors").keys()
    )


@pytest.mark.slow
def test_a_wheel_runs_outside_the_checkout_and_copies_out_its_scripts(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "cifar*-python*", "FashionMNIST"),
    )
    install = "-m pip install --quiet --no-deps --no-build-isolation --no-index --target"
    run([sys.executable, *words(install, site, source)], tmp_path / "log")
    shutil.rmtree(source)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = run([sys.executable, "-c", "import common.scripts as s; print(s.__file__)"], tmp_path / "log", **outside)
    assert where.startswith(str(site)) and (site / "common/py.typed").exists()
    run(launch_command(2, "-m common.scripts.regression --max-steps 3"), tmp_path / "log", **outside)
    assert [results(folder)["world_size"] for folder in tmp_path.glob("runs/regression-*")] == [2]

    copy = [sys.executable, site / "bin" / "ddp-recipes", "copy", "mine"]
    run(copy, tmp_path / "log", **outside)
    for name in (
        "scripts/cifar100.py",
        "scripts/predict.py",
        "accelerate_configs/cpu.yaml",
        "accelerate_configs/slurm.sbatch",
    ):
        assert (tmp_path / "mine" / name).read_bytes() == (ROOT / name).read_bytes()
    (tmp_path / "mine/scripts/cifar100.py").write_text("edited")
    assert "overwritten" in run(copy, tmp_path / "log", status=1, **outside)
    assert (tmp_path / "mine/scripts/cifar100.py").read_text() == "edited"


@pytest.mark.parametrize(
    ("listing", "suggested"),
    [
        ("AuthenticAMD avx512_bf16", True),
        ("AuthenticAMD avx2", False),
        ("GenuineIntel avx512_bf16 amx_bf16", True),
        ("GenuineIntel avx512_bf16", False),
    ],
)
def test_bf16_is_suggested_only_where_it_is_faster(listing, suggested, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text(listing)
    monkeypatch.setattr(machine, "Path", lambda _: tmp_path / "cpuinfo")
    assert bool(machine.bfloat16_hint()) == suggested


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a thread's state")
def test_exit_waits_for_a_thread_that_is_still_at_work():
    worker = threading.Thread(target=hashlib.pbkdf2_hmac, args=("sha256", b"", b"", 10**6))  # without Python's lock
    worker.start()
    machine.let_threads_settle(patience=60)
    worker.join(0.05)
    assert not worker.is_alive()
