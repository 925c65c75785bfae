"""How MLflow's runs end."""

import pytest

from mood.infra.tracking import liveness, mlflow_runs
from mood.infra.tracking.mlflow_runs import client, tracked


def broken(*arguments, **options):
    raise ConnectionError


def statuses(*runs):
    return [client().get_run(run.run_id).info.status for run in runs]


def test_runs_end_after_a_tracking_error():
    with tracked("parent", "tests") as parent:
        with pytest.raises(ValueError), tracked("child", parent) as child:
            child.attempt(broken)
            raise ValueError
        with tracked("never made", parent):
            pass
    assert statuses(parent, child) == ["FINISHED", "FAILED"]
    assert client().get_run(parent.run_id).data.tags["tracking"] == "incomplete"
    assert not list(mlflow_runs._pending_statuses().iterdir())


def test_an_end_that_mlflow_missed_is_sent_by_the_next_run(monkeypatch):
    with monkeypatch.context() as patch, tracked("parent", "tests") as run:
        patch.setattr(client(), "set_terminated", broken)
    assert statuses(run) == ["RUNNING"]
    liveness.close_dead_runs()
    assert statuses(run) == ["FINISHED"]
