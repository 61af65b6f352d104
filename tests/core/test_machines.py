"""Two machines: network namespaces joined by veth where those are permitted, loopback elsewhere."""

import contextlib
import os
import pty
import select
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import (
    ACCELERATE,
    CONFIGS,
    LAUNCH,
    ROOT,
    Job,
    checkpoint_steps,
    free_port,
    logged,
    results,
    script_file,
    train,
    wait_until,
    weight_gap,
    words,
)

pytestmark = [pytest.mark.slow, pytest.mark.alone]

TABLE = "a,y\n" + "".join(f"{n % 17},{3 * (n % 17) + n % 3}\n" for n in range(500))
FLAGS = "--recipe reference --data table.csv --target y --global-batch-size 8 --output-dir run"


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@contextlib.contextmanager
def namespace(label):
    """Yields None where namespaces are not permitted."""
    name = f"recipes-{os.getpid()}-{label}"
    try:
        ip(f"netns add {name}")
    except (OSError, subprocess.CalledProcessError):
        yield None
        return
    try:
        ip(f"-n {name} link set lo up")
        yield name
    finally:
        ip(f"netns delete {name}")


class Machines:
    def __init__(self, root, namespaces, stack):
        self.disks, self.namespaces, self.stack = [root / "first", root / "second"], namespaces, stack
        self.address, self.port = "192.0.2.1" if namespaces else "127.0.0.1", free_port()
        for rank in (0, 1):
            self.replace_disk(rank)

    def replace_disk(self, rank):
        shutil.rmtree(self.disks[rank], ignore_errors=True)
        self.disks[rank].mkdir()
        (self.disks[rank] / "table.csv").write_text(TABLE)

    def start(self, rank, *rest, config=None):
        shipped = words(
            CONFIGS / "multi_node.yaml",
            "--machine_rank",
            rank,
            "--main_process_ip",
            self.address,
            "--main_process_port",
            self.port,
        )
        inside = ["ip", "netns", "exec", self.namespaces[rank]] if self.namespaces else []
        command = [*inside, *LAUNCH, "--config_file", *([config] if config else shipped), *words(*rest)]
        disk = self.disks[rank]
        environment = os.environ | {"DDP_RECIPES_CACHE": str(disk / "cache")}
        return self.stack.enter_context(Job(command, disk / "log", cwd=disk, env=environment))

    def start_both(self, *rest):
        return [self.start(rank, *rest) for rank in (0, 1)]


@pytest.fixture
def machines(tmp_path):
    with contextlib.ExitStack() as stack:
        names = [stack.enter_context(namespace(label)) for label in "ab"]
        if all(names):
            ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
            for host, name in enumerate(names, 1):
                ip(f"-n {name} address add 192.0.2.{host}/24 dev wire")
                ip(f"-n {name} link set wire up")
        yield Machines(tmp_path, names if all(names) else None, stack)


def drive_wizard(path, machines):
    """Answers `accelerate config` for machine 0. Its menus take the number of a choice."""
    answers = {
        "compute environment": "0", "type of machine": "menu:multi-GPU", "How many different machines": "2",
        "rank of this machine": "0", "IP address": machines.address, "What is the port": str(machines.port),
        "should be used for distributed training": "2",
    }  # fmt: skip
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*ACCELERATE, "config", "--config_file", path], stdin=theirs, stdout=theirs, stderr=theirs
    ) as wizard:
        screen, deadline = "", time.monotonic() + 120
        while wizard.poll() is None:
            if time.monotonic() > deadline:
                wizard.kill()
            if select.select([ours], [], [], 0.15)[0]:
                screen += os.read(ours, 4096).decode(errors="replace")
            elif "?" in screen or screen.rstrip().endswith(":"):
                answer = next((answer for question, answer in answers.items() if question in screen), "")
                if answer.startswith("menu:"):
                    choices = [line for line in screen.split("enter")[-1].splitlines() if any(map(str.isalpha, line))]
                    answer = str(next(index for index, line in enumerate(choices) if answer[5:] in line))
                os.write(ours, answer.encode())
                time.sleep(0.1)
                os.write(ours, b"\r")
                screen = ""
    assert wizard.returncode == 0, screen


def test_doctor_passes_with_the_file_that_the_wizard_writes(machines, tmp_path):
    drive_wizard(config := tmp_path / "wizard.yaml", machines)
    jobs = [machines.start(rank, "--machine_rank", rank, script_file("doctor"), config=config) for rank in (0, 1)]
    assert [job.finish() for job in jobs] == [0, 0], jobs[0].output
    rows = [line.split() for line in jobs[0].output.splitlines() if " cpu" in line and "threads:" not in line]
    assert [(row[1], row[-1]) for row in rows] == [("0", "True"), ("1", "False")]
    assert "all-reduce: correct" in jobs[0].output and "not shared" in jobs[0].output
    if not machines.namespaces:
        pytest.skip("the choice of an interface shows only between network namespaces")
    assert [row[-3] for row in rows] == ["wire", "wire"]


def test_a_killed_machine_ends_the_other_and_an_empty_one_replaces_it(machines, tmp_path):
    folder, flags = machines.disks[0] / "run", f"{FLAGS} --epochs 30"
    first, second = machines.start_both(script_file("regression"), flags)
    first.wait_for("epoch 2 validation")
    second.__exit__()
    assert first.finish(60) != 0 and "lost contact with another process" in first.output

    machines.replace_disk(1)
    first, second = machines.start_both(script_file("regression"), flags)
    assert (first.finish(), second.finish()) == (0, 0), first.output
    assert results(folder)["world_size"] == 2 and 0 < results(folder)["resumed_from_step"] < 1500
    train(
        "regression",
        tmp_path / "alone",
        "--data",
        machines.disks[0] / "table.csv",
        "--target y --global-batch-size 8 --epochs 30",
    )
    assert weight_gap(folder, tmp_path / "alone") < 1e-5, "the machines split the data by global rank"
    assert [row["step"] for row in logged(folder)] == [row["step"] for row in logged(tmp_path / "alone")]


def test_a_bitwise_job_heals_itself_after_kills_on_either_machine(machines, tmp_path):
    flags = f"{FLAGS} --bitwise --batch-size 3 --epochs 15"
    jobs = machines.start_both("--max_restarts 3", script_file("regression"), flags)
    for job, epoch in zip(reversed(jobs), (2, 6)):
        jobs[0].wait_for(f"epoch {epoch} validation")
        job.process.children()[0].kill()
    assert [job.finish() for job in jobs] == [0, 0], jobs[0].output
    assert jobs[0].output.count("resuming from step") == 2 and results(machines.disks[0] / "run")["world_size"] == 2
    train(
        "regression",
        tmp_path / "alone",
        flags,
        "--data",
        machines.disks[0] / "table.csv",
        "--output-dir",
        tmp_path / "alone",
    )
    assert weight_gap(machines.disks[0] / "run", tmp_path / "alone") == 0


def test_a_job_heals_when_only_one_machine_has_restarted(machines):
    jobs = machines.start_both("--max_restarts 1", script_file("regression"), FLAGS)
    wait_until(jobs[1].workers)
    jobs[1].workers()[0].kill()  # during its imports, so the other machine notices nothing
    assert [job.finish() for job in jobs] == [0, 0], jobs[0].output
    assert results(machines.disks[0] / "run")["world_size"] == 2


def test_slow_preparation_trips_no_timeout_and_different_data_is_refused(machines):
    table = machines.disks[1] / "table.csv"
    table.write_text(TABLE.replace("16,", "15,"))
    slow = machines.disks[1] / "slow.py"
    slow.write_text(
        "import sys, time\nfrom common.data import cache\nfrom common.scripts import regression\n"
        "build = cache.find_or_build\ncache.find_or_build = lambda *a: time.sleep(9) or build(*a)\n"
        "regression.main(regression.parse_args(sys.argv[1:]))\n"
    )
    jobs = [
        machines.start(rank, file, FLAGS, "--timeout 6") for rank, file in enumerate([script_file("regression"), slow])
    ]
    for job in jobs:
        assert job.finish() != 0 and "the machines have different data" in job.output, job.output


def test_a_cut_link_ends_both_within_the_timeout(machines):
    if not machines.namespaces:
        pytest.skip("cutting a link needs network namespaces")
    jobs = machines.start_both(script_file("regression"), FLAGS, "--epochs 100000 --timeout 6")
    jobs[0].wait_for("epoch 1 validation")
    ip(f"-n {machines.namespaces[1]} link set wire down")
    for job in jobs:
        assert job.finish(60) != 0 and "lost contact with another process" in job.output, job.output


def test_a_machine_that_never_arrives_ends_the_launch(machines):
    job = machines.start(0, "--rdzv_conf timeout=2", script_file("regression"), FLAGS)
    assert job.finish(60) != 0 and "1/2 clients joined" in job.output


SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.socket,cred_expire=5
StateSaveLocation={root}
SlurmctldPidFile={root}/slurmctld.pid
SlurmdSpoolDir={root}/spool-%n
SlurmdPidFile={root}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
GresTypes=gpu
SelectType=select/cons_tres
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=one NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=1 Gres=gpu:4
NodeName=two NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=1 Gres=gpu:4
PartitionName=all Nodes=one,two Default=YES State=UP
"""


@pytest.fixture
def slurm(tmp_path):
    if not all(map(shutil.which, ["slurmctld", "slurmd", "munged", "sbatch"])):
        pytest.skip("Slurm is not installed")
    with namespace("slurm") as name, contextlib.ExitStack() as stack:
        if not name:
            pytest.skip("a private Slurm needs a network namespace")
        # Slurm's name lookups want an address besides loopback's.
        ip(f"-n {name} link add wire type veth peer name end")
        ip(f"-n {name} address add 192.0.2.1/24 dev wire")
        (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(root=tmp_path))
        (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but detecting one fails here
        for number in range(4):
            (tmp_path / f"gpu{number}").symlink_to("/dev/null")
        (tmp_path / "gres.conf").write_text(f"Name=gpu File={tmp_path}/gpu[0-3]\n")
        for node in ("one", "two"):
            (tmp_path / f"spool-{node}").mkdir()
        (tmp_path / "munge.key").write_bytes(os.urandom(128))
        (tmp_path / "munge.key").chmod(0o600)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        options = {"env": os.environ | {"SLURM_CONF": str(tmp_path / "slurm.conf"), "PATH": path}, "cwd": ROOT}
        inside = ["ip", "netns", "exec", name]
        munge = [
            f"--{kind}={tmp_path}/munge.{kind.removesuffix('-file')}"
            for kind in ("socket", "key-file", "pid-file", "seed-file")
        ]
        daemons = [
            ["munged", "-F", "-f", *munge],
            words("slurmctld -D"),
            words("slurmd -D -N one"),
            words("slurmd -D -N two"),
        ]
        for index, daemon in enumerate(daemons):
            stack.enter_context(Job([*inside, *daemon], tmp_path / f"daemon-{index}.log", **options))
            wait_until((tmp_path / "munge.socket").exists, 20)

        def command(*parts):
            return subprocess.run([*inside, *words(*parts)], capture_output=True, text=True, **options).stdout.strip()

        wait_until(lambda: command("sinfo --noheader --format %D:%t") == "2:idle", 60)
        yield command
        command("scancel --signal KILL --full --user root")


def test_slurm_starts_a_process_for_each_gpu_that_was_asked_for(slurm, tmp_path):
    (rank := tmp_path / "rank.sh").write_text('echo "rank $RANK of $WORLD_SIZE"\n')
    slurm(
        "sbatch --wait --gpus-per-node 2 --output",
        log := tmp_path / "job.log",
        CONFIGS / "slurm.sbatch",
        "--no_python bash",
        rank,
    )
    ranks = sorted(line for line in log.read_text().splitlines() if line.startswith("rank"))
    assert ranks == [f"rank {n} of 4" for n in range(4)], log.read_text()


def test_slurm_job_saves_on_the_time_limit_signal_requeues_and_finishes(slurm, tmp_path):
    folder, log, flags = tmp_path / "run", tmp_path / "job.log", "--global-batch-size 16 --epochs 4"
    job = slurm(
        "sbatch --parsable --output",
        log,
        CONFIGS / "slurm.sbatch",
        script_file("regression"),
        flags,
        "--output-dir",
        folder,
    )
    wait_until(lambda: log.exists() and "global batch" in log.read_text(), 90)
    slurm("scancel --batch --signal USR1", job)
    wait_until(lambda: "Restarts=1" in (state := slurm("scontrol show job", job)) and "JobState=PENDING" in state, 90)
    stopped_at = checkpoint_steps(folder)[-1]
    assert f"Stopped and saved at step {stopped_at}." in log.read_text()
    # Slurm would hold it back for two minutes, and fails a job that restarts in the second of its requeue.
    slurm(f"scontrol update JobId={job} StartTime=now+2")
    wait_until(lambda: not slurm("squeue --noheader --jobs", job))
    assert "JobState=COMPLETED" in slurm("scontrol show job", job), log.read_text()
    assert (results(folder)["world_size"], results(folder)["resumed_from_step"]) == (2, stopped_at)
    train("regression", tmp_path / "alone", flags)
    assert weight_gap(folder, tmp_path / "alone") < 1e-4
