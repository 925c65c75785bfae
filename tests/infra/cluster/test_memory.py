"""How many networks train at once."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from mood.infra.cluster import memory
from mood.tasks.training import jobs_at_once
from ood_models.inference.runtime import Hardware, Runtime
from ood_models.networks.resolve import random_network, untrained_network
from ood_models.settings.recipes import Recipe

GB = 10**9


@pytest.mark.parametrize(
    ("line", "controller"), [("0::/job/step", ""), ("4:memory:/job/step", "memory")]
)
def test_a_limit_on_an_enclosing_cgroup_counts(tmp_path, monkeypatch, line, controller):
    limit, usage, cache = memory.FILES[controller]
    (job := tmp_path / controller / "job").joinpath("step").mkdir(parents=True)
    files = {limit: 5000, usage: 3000, "memory.stat": f"{cache} 500", f"step/{limit}": "max"}
    for name, text in files.items():
        (job / name).write_text(f"{text}\n")
    (tmp_path / "own").write_text(f"{line}\n1:cpu:/\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    assert memory.available() == 2500


def test_fewer_train_at_once_in_less_memory_or_with_larger_batches(store, monkeypatch):
    network = random_network(untrained_network("wrn-10-1"), 0, store)
    hardware = Hardware(Runtime("cpu", "float32"), cpus=16, gpus=0)
    plan = SimpleNamespace(hardware=hardware, workers=1, network=network, own={})

    def at_once(free, *recipes):
        monkeypatch.setattr(memory, "available", lambda: free * GB)
        return jobs_at_once(plan, 10, dict(enumerate(recipes)))

    small, large = (Recipe.of("focal", batch_size=size) for size in (16, 16_000))
    assert [at_once(free, small) for free in (64, 7, 1)] == [4, 2, 1]
    assert at_once(16, small, large) == 1
    assert at_once(16, replace(large, accumulate=1000)) == 4
