"""Each guard catches its own case, and spares the right script that looks like it."""

import errno
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from habits import a_launch, mlp, table
from helpers import launch_command, refusal, results, run
from torch.utils.data import DataLoader, RandomSampler

from common import Accelerator
from common.accelerator import Lock, is_timing
from common.accelerator.processes import machine
from common.accelerator.saving import lock

TIMINGS = """
    seconds epoch_time time_per_step samples_per_second samples/s train_runtime time/data elapsed_total stepTime
    max_memory_allocated gpu_mem_gb latency_ms throughput speed train_speed rank local_rank pid fps eta
"""
SCORES = "wind_speed_mae wind_speed mean_rank rank_1 time_series_cindex mae_minutes time/rmse ms_ssim f1 memory_recall"

SCRIPT = """
import sys, torch
from common import Accelerator
accelerator = Accelerator(run_dir=sys.argv[1], config={})
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
loader = torch.utils.data.DataLoader(torch.ones(4, 1), 4)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
for epoch in accelerator.epochs(loader, 2):
    for x in loader:
        accelerator.backward(model(x).mean())
        optimizer.step()
    scheduler.step()
accelerator.end_training()
print(accelerator.num_processes, "processes", file=(kept_open := open(sys.argv[1] + "/mine.txt", "w")))
if "everywhere" in sys.argv:
    for x in loader:
        accelerator.gather_for_metrics(x)
elif accelerator.is_main_process:
    list(loader)
"""


def test_a_timing_is_told_from_a_score():
    assert [name for name in TIMINGS.split() if not is_timing(name)] == []
    assert [name for name in SCORES.split() if is_timing(name)] == []


@pytest.mark.parametrize(("where", "status"), [("everywhere", 0), ("on_main", 1)])
def test_a_long_schedule_is_spared_and_a_final_test_on_one_process_is_not(tmp_path, where, status):
    (script := tmp_path / "mine.py").write_text(SCRIPT)
    output = run(launch_command(2, script, tmp_path / "run", where), tmp_path / "log", status)
    assert ("only some processes have read a prepared loader" in output) == bool(status)
    assert results(tmp_path / "run")["world_size"] == 2
    assert (tmp_path / "run/mine.txt").read_text() == "2 processes\n"


def test_a_resume_by_load_state_stops_and_another_scripts_state_is_a_warm_start(tmp_path, monkeypatch):
    def script(folder, resume=False):
        with a_launch():
            accelerator = Accelerator(run_dir=tmp_path / folder, config={})
            net = mlp()
            optimizer = torch.optim.SGD(net.parameters())
            model, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(table(8), 4))
            if resume:
                accelerator.load_state(tmp_path / "state")
            for _ in accelerator.epochs(loader, 2):
                for x, _ in loader:
                    accelerator.backward(model(x).mean())
                    optimizer.step()
                accelerator.save_state(tmp_path / "state")
            accelerator.end_training()

    script("first")
    assert "every epoch would be trained again" in refusal(script, "second", True)
    monkeypatch.setattr(sys, "argv", ["other.py"])
    script("third", resume=True)
    assert results(tmp_path / "third")["steps"] == 4


def test_without_the_systems_locks_a_living_holder_is_noticed_and_a_dead_one_is_not(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(lock.fcntl, "flock", no_locks)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.1)
    (path := tmp_path / ".lock").write_text("a dead job's last beat")
    first, second = Lock(path), Lock(path)
    assert first.take(time.monotonic())
    assert not second.take(time.monotonic())
    first.release()
    assert second.take(time.monotonic())
    second.release()


def test_a_lock_that_holds_on_one_machine_alone_keeps_another_machine_out(tmp_path, monkeypatch):
    monkeypatch.setattr(lock.fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.1)
    first, second = Lock(tmp_path / ".lock"), Lock(tmp_path / ".lock")
    assert first.take(time.monotonic())
    monkeypatch.setattr(lock.socket, "gethostname", lambda: "elsewhere")
    assert not second.take(time.monotonic())
    first.release()
    assert second.take(time.monotonic())
    second.release()


@pytest.mark.parametrize(("visible", "count"), [("0,1", 2), ("", 0), ("-1,-1", 0)])
def test_gpus_are_seen_without_torch_unless_they_are_hidden(tmp_path, monkeypatch, visible, count):
    for name in "nvidia0", "nvidia1", "nvidiactl":
        (tmp_path / name).touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert machine.offered_gpus(tmp_path) == count


def test_an_endless_sampler_is_left_and_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr("common.accelerator.batches.loader.MOST_DRAWN_AHEAD", 50)

    def script(folder, dies=False):
        accelerator, net = Accelerator(run_dir=tmp_path / folder, config={}), mlp()
        sampler = RandomSampler(table(25), True, 10**10, torch.Generator().manual_seed(0))
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        model, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(table(25), 8, sampler=sampler))
        for epoch in accelerator.epochs(loader, 3):
            if dies and epoch == 2:
                raise InterruptedError
            for _, (x, y) in zip(range(3), loader):
                accelerator.backward(F.cross_entropy(model(x), y))
                optimizer.step()
        accelerator.end_training()
        return net.state_dict()

    with pytest.raises(InterruptedError):
        script("killed", dies=True)
    torch.testing.assert_close(script("killed"), script("whole"), rtol=0, atol=0)
    assert results(tmp_path / "killed")["resumed_from_step"] == 6
