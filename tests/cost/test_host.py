import sys

import psutil
import pytest
import torch
from torch import nn

import snugfit
from snugfit.cost import host

GIB = 1 << 30
UNLIMITED = 9223372036854771712

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")

V2 = "30 25 0:26 / {} rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = "31 25 0:27 {} {{}} rw - cgroup cgroup rw,cpu,memory"
# Each has the process's groups, the mount, the files under that, and the GiB that they leave.
LAYOUTS = {
    "version 2, in a container": ("0::/", V2, {"memory.max": 4 * GIB, "memory.current": GIB}, 3),
    "version 2, throttled": ("0::/", V2, {"memory.max": "max", "memory.high": 2 * GIB, "memory.current": GIB}, 1),
    "version 2, where a sibling has used the parent's room": (
        "0::/job/task",
        V2,
        {"job/memory.max": 8 * GIB, "job/memory.current": 6 * GIB}
        | {"job/task/memory.max": 5 * GIB, "job/task/memory.current": GIB},
        2,
    ),
    "version 2, full of cached files": (
        "0::/",
        V2,
        {"memory.max": 6 * GIB, "memory.current": 6 * GIB}
        | {"memory.stat": f"active_file {GIB}\ninactive_file {3 * GIB}\nfile_mapped {GIB}"},
        3,
    ),
    "version 1, nested": (
        "5:pids:/other\n4:cpu,memory:/job/task\n0::/",
        V1.format("/"),
        {"job/memory.limit_in_bytes": 4 * GIB, "job/memory.usage_in_bytes": 3 * GIB}
        | {"job/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}"}
        | {"job/task/memory.limit_in_bytes": UNLIMITED, "job/task/memory.usage_in_bytes": GIB},
        2,
    ),
    "version 1, in a container whose parent is limited": (
        "4:cpu,memory:/docker/1f",
        V1.format("/docker/1f"),
        {"memory.limit_in_bytes": UNLIMITED, "memory.usage_in_bytes": GIB}
        | {"memory.stat": f"hierarchical_memory_limit {3 * GIB}"},
        2,
    ),
    "no limit": ("0::/job", V2, {"job/memory.max": "max", "job/memory.current": GIB}, 64),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cgroup_leaves_what_a_machine_of_that_size_would(layout, tmp_path, monkeypatch):
    def usable_with(available):
        machine = psutil.virtual_memory()._replace(available=available)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
        return host.usable_host_memory(), host.usable_host_memory(sharers=2)

    groups, mount, files, left = LAYOUTS[layout]
    monkeypatch.setattr(host, "_SELF", tmp_path)
    expected = usable_with(left * GIB)

    (tmp_path / "cgroup").write_text(groups)
    (tmp_path / "mountinfo").write_text(mount.format(rf"{tmp_path}/all\040groups"))
    for name, content in files.items():
        path = tmp_path / "all groups" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    assert usable_with(64 * GIB) == expected
    assert left * GIB / 2 < expected[0] < left * GIB


@pytest.mark.parametrize(("kind", "field"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_what_a_limit_on_the_process_leaves_can_be_allocated(kind, field):
    process, kind = psutil.Process(), getattr(psutil, kind)
    usual, room = process.rlimit(kind), 2 * GIB + torch.get_num_threads() * (72 << 20)
    process.rlimit(kind, (getattr(process.memory_info(), field) + room, usual[1]))
    try:
        budget = snugfit.compile(nn.Linear(2, 2), (torch.ones(2),), memory="1TiB", backend="eager").plan.budget
        torch.empty(budget, dtype=torch.uint8)
    finally:
        process.rlimit(kind, usual)
    assert GIB < budget < room
