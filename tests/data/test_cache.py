"""One cache for several machines."""

import fcntl
import socket

import numpy as np

from common.data import cache


def write_a_sample(writer):
    writer.add("train", [0], inputs=np.ones((1, 2), np.float32), targets=np.ones(1, np.float32))
    writer.close({}, [])


def test_two_machines_build_one_entry_where_a_lock_holds_only_within_each(tmp_path, monkeypatch):
    monkeypatch.setenv("DDP_RECIPES_CACHE", str(tmp_path))
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)

    def overtaken(writer):
        monkeypatch.setattr(socket, "gethostname", lambda: "other")
        cache.find_or_build(["data"], "1", write_a_sample)
        write_a_sample(writer)

    entry = cache.find_or_build(["data"], "1", overtaken)
    assert cache.open_entry(entry)[0]["train"]["inputs"].tolist() == [[1, 1]]
    assert sorted(each.name for each in entry.parent.iterdir()) == ["lock", "version-1"]


def test_what_a_killed_job_has_left_is_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("DDP_RECIPES_CACHE", str(tmp_path))
    home = cache.find_or_build(["data"], "1", write_a_sample).parent
    (home / f"partial-{socket.gethostname()}@{2**22 + 1}").mkdir()
    cache.find_or_build(["data"], "2", write_a_sample)
    assert sorted(each.name for each in home.iterdir()) == ["lock", "version-2"]
