"""The kernels' number of threads, under simulated loads and quotas."""

import math

import pytest
import torch
from tiny import tiny_inputs, tiny_model

import hf_specprefill as sp
from hf_specprefill.compat import control_groups
from hf_specprefill.engine import memory
from hf_specprefill.kernels.cpu import threads
from hf_specprefill.kernels.cpu.threads import Usage, free_cores, n_threads, quota
from hf_specprefill.kernels.dispatch import cpu_backend


@pytest.fixture
def idle_machine():
    """These tests supply their own load."""


@pytest.fixture
def machine(monkeypatch):
    """Four cores and four threads. Calling it lets a second pass in which others and we use so many cores."""
    usage = [Usage(0.0, 0.0, [0.0] * 4)]

    def run(others, own):
        clock, ours, busy = usage[0]
        usage[0] = Usage(clock + 1, ours + own, [seconds + (others + own) / 4 for seconds in busy])
        return n_threads()

    monkeypatch.setattr(threads, "_LOAD", threads._Load())
    monkeypatch.setattr(threads, "_INTERVAL", 0)
    monkeypatch.setattr(threads, "quota", lambda: math.inf)
    monkeypatch.setattr(Usage, "now", lambda: usage[0])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    return run


def test_busy_cores_are_left_alone_until_they_are_free_again(machine):
    loads = [(0, 0), (0, 4), (0.2, 3.8), (0.7, 3.3), (1, 3), (2, 2), (3.8, 0.2), (0, 1)]
    assert [machine(*load) for load in loads] == [4, 4, 4, 3, 3, 2, 1, 4]


@pytest.mark.parametrize(("own", "expected"), [(0.5, 2), (60, 1)], ids=["while we waited", "during a long pass"])
def test_a_load_counts_only_if_we_were_working(monkeypatch, own, expected):
    usages = iter([Usage(0, 0, [0, 0]), Usage(60, own, [60, 60])])
    monkeypatch.setattr(threads, "_INTERVAL", 0)
    monkeypatch.setattr(threads, "quota", lambda: 2)
    monkeypatch.setattr(threads, "_affinity", lambda *_: {0, 1})
    monkeypatch.setattr(Usage, "now", lambda: next(usages))
    load = threads._Load()
    assert [load.limit(2), load.limit(2)] == [2, expected]


def test_a_load_on_cores_that_we_cannot_use_does_not_count():
    before, after = Usage(0, 0, [0, 0, 0, 0]), Usage(1, 2, [1, 1, 1, 1])
    assert free_cores(before, after, {0, 1}) == 2
    assert free_cores(before, after._replace(own=1), {0, 1}) == 1


def test_a_calling_thread_that_is_bound_to_one_core_does_not_limit_the_others(machine, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    assert [machine(0, 4), machine(0, 4)] == [4, 4]


def test_a_mask_with_fewer_cores_than_torch_has_threads_holds_from_the_first_pass(machine, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {1, 3}, raising=False)
    monkeypatch.setattr("os.environ", {"OMP_PROC_BIND": "false"})
    assert [machine(0, 2), machine(0, 2)] == [2, 2]
    monkeypatch.setattr(torch, "set_num_threads", (counts := []).append)
    threads.limit_torch_threads()
    assert counts == [2]


def test_the_quota_holds_from_the_first_pass_and_where_the_load_is_hidden(machine, monkeypatch):
    def hidden():
        raise PermissionError

    monkeypatch.setattr(threads, "quota", lambda: 2)
    assert [machine(0, 0), machine(0, 2), machine(3, 1)] == [2, 2, 1]
    monkeypatch.setattr(Usage, "now", hidden)
    assert machine(3, 1) == 2


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000\n"}, math.inf),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "20000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
    ],
)
def test_a_containers_quota(tmp_path, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert quota(tmp_path) == expected


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        (
            "0::/jobs/7/step\n",
            {"jobs/cpu.max": "800 100", "jobs/7/cpu.max": "300 100", "jobs/7/step/cpu.max": "max 100"}
            | {"jobs/8/cpu.max": "100 100", "jobs/7/memory.max": "900", "jobs/7/memory.current": "500"}
            | {"jobs/7/memory.stat": "inactive_file 100"},
        ),
        (
            "5:memory:/a/b\n4:cpu,cpuacct:/c\n3:cpuset:/d\n0::/\n",
            {"cpu/c/cpu.cfs_quota_us": "300", "cpu/c/cpu.cfs_period_us": "100", "memory/a/memory.limit_in_bytes": "900"}
            | {"memory/a/memory.usage_in_bytes": "500", "memory/a/memory.stat": "total_inactive_file 100"},
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_the_limits_of_a_job_and_of_the_groups_above_it(tmp_path, monkeypatch, memberships, files):
    for name, text in {**files, "memberships": memberships}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode() + b"9:pids:/caf\xe9" * (name == "memberships"))
    monkeypatch.setattr(control_groups, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    assert (quota(tmp_path), memory.free_bytes(torch.device("cpu"))) == (3, 500)


def test_the_real_load_can_be_read():
    before, after = Usage.now(), Usage.now()
    assert after.own >= before.own
    assert 0 < sum(before.busy) <= sum(after.busy)


def test_a_number_of_threads_that_changes_within_a_call_changes_no_bit(monkeypatch):
    model = sp.enable(tiny_model(dtype=torch.bfloat16), None, prefix_cache=0)
    options = {**tiny_inputs(9, 4), "max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    expected, module, used = model.generate(**options).logits, cpu_backend().module, []
    run_stack = module.run_stack
    monkeypatch.setattr(module, "run_stack", lambda **given: (used.append(given["n_threads"]), run_stack(**given))[1])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(threads._Load, "limit", lambda self, wanted: 1 + len(used) % 3)
    assert all(map(torch.equal, model.generate(**options).logits, expected))
    assert set(used) == {1, 2, 3}
