import pytest
import ray.exceptions
import torch

from mood.infra.cluster.ray_driver import describe


@pytest.mark.parametrize(
    "error",
    [
        ray.exceptions.OutOfMemoryError("A task was killed.\nSet max_restarts."),
        torch.OutOfMemoryError("Tried to allocate 2 GiB."),
        RuntimeError("Training failed:\ntorch.OutOfMemoryError: Tried to allocate 2 GiB.\nSee"),
    ],
)
def test_running_out_of_memory_names_the_flag_that_helps(error):
    assert "--accumulate" in describe(error)


def test_any_other_failure_is_told_by_its_last_line():
    assert describe(ValueError("Traceback\nNo such node\n")) == "On Ray, ValueError: No such node"
