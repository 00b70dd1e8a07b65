"""Finding the memory limit in the control groups, as each kind of host lays them out."""

import pytest

from replay_core.engine.memory import cgroup_limits

JOB = "system.slice/slurmstepd.scope/job_7"
HOSTS = {
    "slurm, version 2": (
        f"0::/{JOB}/step_0/user/task_0\n",
        {f"{JOB}/step_0/user/task_0/memory.max": "max", f"{JOB}/step_0/memory.max": 900, f"{JOB}/memory.max": 500},
    ),
    "slurm, version 1": (
        "5:cpu,cpuacct:/other\n4:memory:/slurm/uid_1/job_7/step_0\n0::/\n",
        {
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "memory/slurm/uid_1/job_7/memory.limit_in_bytes": 500,
            "memory/other/memory.limit_in_bytes": 1,
        },
    ),
    "a systemd unit with MemoryHigh": (
        "0::/system.slice/a:b.service\n",
        {"system.slice/a:b.service/memory.high": 500, "system.slice/other.service/memory.max": 1},
    ),
    "a container with a namespace": ("0::/\n", {"memory.max": 500}),
    "a container without one": ("4:memory:/docker/0123\n", {"memory/memory.limit_in_bytes": 500}),
}


@pytest.mark.parametrize("host", HOSTS)
def test_the_tightest_limit_on_this_process_is_found(tmp_path, host):
    membership, limits = HOSTS[host]
    contents = {f"sys/fs/cgroup/{name}": f"{limit}\n" for name, limit in limits.items()}
    for name, text in {"proc/self/cgroup": membership, **contents}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert min(cgroup_limits(tmp_path)) == 500


def test_a_system_without_control_groups_has_no_limit(tmp_path):
    assert cgroup_limits(tmp_path) == []
