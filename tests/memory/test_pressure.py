"""The policy's parts on their own: scripted device statistics, and control group files in a folder."""

import inspect
import itertools
import re
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
from torch.torch_version import TorchVersion

from tests.memory.scripted import GIB, ScriptedDevice
from zero_ext.memory.allocators import DeviceCache, PinnedCache, Usage
from zero_ext.memory.host import Headroom, HostMemory
from zero_ext.memory.pressure import LONGEST_PAUSE, BackOff, Gauge

MIB = 2**20


def test_the_scripted_keys_are_those_that_torch_documents():
    for function in (torch.cuda.memory_stats, torch.cuda.host_memory_stats):
        documented = set()
        for key in re.findall(r'``"([^"]+)"``', inspect.getdoc(function)):
            choices = [part.strip("{}").split(",") for part in key.split(".")]
            documented |= set(map(".".join, itertools.product(*choices)))
        assert set(getattr(ScriptedDevice(), function.__name__)()) <= documented


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        pytest.param({}, False, id="room to spare"),
        pytest.param({"retries": 1}, True, id="a retry, even with room"),
        pytest.param({"reserved": 78 * GIB}, True, id="full of cache"),
        pytest.param({"others": 38 * GIB}, True, id="another process took the rest"),
        pytest.param({"reserved": 78 * GIB, "allocated": 78 * GIB - MIB}, False, id="full of live tensors"),
        pytest.param({"reserved": 78 * GIB, "split": 48 * GIB}, False, id="the cache is in split blocks"),
        pytest.param({"reserved": 78 * GIB, "pending": 48 * GIB}, False, id="streams still use the cache"),
        pytest.param({"reserved": 73 * GIB, "allocated": 73 * GIB - 100 * MIB}, False, id="little beside the free"),
    ],
)
def test_device_pressure(state, expected):
    device = ScriptedDevice()
    gauge = Gauge(device.as_allocator())
    vars(device).update(state)
    assert gauge.under_pressure() is expected


def test_a_retry_counts_once_and_not_if_it_came_before_the_engine():
    device = ScriptedDevice()
    device.retries = 5
    gauge, readings = Gauge(device.as_allocator()), []
    for device.retries in (5, 6, 6, 0, 1):  # 0: the user has reset the statistics
        readings.append(gauge.under_pressure())
    assert readings == [False, True, False, False, True]


def test_an_accelerator_without_statistics_reads_as_empty():
    accelerator = SimpleNamespace(memory_stats=lambda: None, available_memory=lambda: 1, total_memory=lambda: 100)
    cache = DeviceCache(accelerator, None)
    assert (cache.usage(), cache.headroom(), Gauge(cache).under_pressure()) == ((0, 0, 0), (1, 100), False)


@mock.patch.object(torch, "__version__", TorchVersion("2.13.0+cu130"))
def test_the_pinned_cache_answers_to_host_memory():
    device, host = ScriptedDevice(), mock.Mock(HostMemory)
    device.pinned_owned, device.pinned_active = 3 * GIB, GIB
    cache = PinnedCache(device, host)
    assert cache.usage() == Usage(live=GIB, cached=2 * GIB, releasable=2 * GIB)
    for free, expected in ((32 * GIB, False), (GIB, True)):
        host.headroom.return_value = Headroom(free, 64 * GIB)
        assert Gauge(cache).under_pressure() is expected


@mock.patch.object(torch, "__version__", TorchVersion("2.11.0+cu130"))
def test_where_torch_never_counts_a_free_a_clear_tells_what_is_pinned():
    device = ScriptedDevice()
    device.pinned_owned, device.pinned_active = 3 * GIB, 40 * GIB
    cache = PinnedCache(device, mock.Mock(HostMemory))
    assert cache.usage().releasable == 3 * GIB
    with mock.patch.object(torch.accelerator, "empty_host_cache", create=True) as empty:
        empty.side_effect = lambda: setattr(device, "pinned_owned", GIB)
        cache.clear()
    assert cache.usage() == Usage(live=GIB, cached=0, releasable=0)
    device.pinned_owned = 2 * GIB
    assert cache.usage() == Usage(live=GIB, cached=GIB, releasable=GIB)


def test_pauses_double_up_to_a_limit_and_end_with_the_pressure():
    back_off, pauses = BackOff(), []
    for _ in range(14):
        back_off.cleared(0)
        pauses.append(next(step for step in itertools.count() if not back_off.paused(step)))
    assert pauses == [1, 1, 4, 8, 16, 32, 64, 128, 256, 512, *[LONGEST_PAUSE] * 4]
    back_off.calm()
    back_off.cleared(0)
    assert not back_off.backing_off and not back_off.paused(1)


V2 = {"memory.max": GIB, "memory.current": 900 * MIB, "memory.stat": f"anon 1\ninactive_file {100 * MIB}"}
V1 = {
    "memory.limit_in_bytes": GIB,
    "memory.usage_in_bytes": 900 * MIB,
    "memory.stat": f"total_active_file {40 * MIB}\ntotal_inactive_file {60 * MIB}",
}
UNLIMITED = {"memory.max": "max", "memory.high": "max", "memory.current": MIB}


def host_in(folder, kind, membership, root, groups):
    (folder / "cgroup").write_text(f"3:cpu:/elsewhere\n{membership}\n")
    (folder / "mountinfo").write_text(f"1 0 0:1 / / rw - ext4 disk rw\n2 1 0:2 {root} {folder}/fs rw - {kind} x rw\n")
    for group, files in groups.items():
        (folder / "fs" / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / "fs" / group / name).write_text(f"{content}\n")
    return HostMemory(folder)


@pytest.mark.parametrize(
    "container",
    [
        pytest.param(("cgroup2", "0::/", "/", {".": V2}), id="v2, own namespace"),
        pytest.param(("cgroup2", "0::/job/task", "/", {"job": V2, "job/task": UNLIMITED}), id="v2, parent's limit"),
        pytest.param(("cgroup2", "0::/", "/", {".": {**V2, "memory.max": "max", "memory.high": GIB}}), id="v2, high"),
        pytest.param(("cgroup", "4:memory:/docker/1", "/docker/1", {".": V1}), id="v1, own group mounted"),
        pytest.param(("cgroup", "4:memory:/slurm/1", "/", {"slurm/1": V1}), id="v1, whole tree mounted"),
    ],
)
def test_a_containers_limit_counts_and_its_page_cache_does_not(tmp_path, container):
    assert host_in(tmp_path, *container).headroom() == Headroom(224 * MIB, GIB)


def test_without_a_limit_the_machine_counts(tmp_path):
    for host in (HostMemory(tmp_path), host_in(tmp_path, "cgroup2", "0::/", "/", {".": UNLIMITED})):
        assert host.headroom().total == psutil.virtual_memory().total


def test_tensors_that_a_stream_still_holds_count_as_live():
    scripted = ScriptedDevice()
    scripted.pending = 2 * GIB
    assert scripted.as_allocator().usage() == (32 * GIB, 8 * GIB, 8 * GIB)
