"""A repeated sweep, against an empty Prefect and MLflow flow of the same shape."""

import sys
from argparse import Namespace
from functools import partial

from benchmarks.harness import MOOD, command, race, show
from mood.infra import workspace
from ood_models.data.datasets import locate, open_dataset


def empty_flow(classes: int) -> None:
    from mlflow import MlflowClient
    from prefect import flow, task
    from prefect.task_runners import ThreadPoolTaskRunner

    mlflow, step = (
        MlflowClient(f"sqlite:///{workspace.folder('empty')}/mlflow.db"),
        task(lambda: None),
    )

    def tracked(**tags: str) -> str:
        mlflow.set_terminated(run := mlflow.create_run("0", tags=tags).info.run_id)
        return run

    @flow
    def child(parent: str) -> None:
        for _ in range(3):
            step()
        tracked(**{"mlflow.parentRunId": parent})

    @flow(task_runner=ThreadPoolTaskRunner(4))
    def sweep() -> None:
        for _ in range(4):
            step()
        task(lambda parent: child(parent)).map([tracked()] * classes).result()

    sweep()


def run(options: Namespace) -> None:
    source = locate(options.data, workspace.folder("datasets"))
    classes = len(open_dataset(source, "standard").train.classes)
    each = str(max(20, options.images // classes))
    words = [
        MOOD,
        "sweep",
        options.data,
        "--preset=fast",
        f"--backbone={options.backbone}",
        "--train-per-class",
        each,
        "--test-per-class",
        each,
    ]
    own = {
        "PREFECT_HOME": str(workspace.folder("empty")),
        "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "120",
    }
    contenders = {
        "mood sweep": partial(command, *words),
        "the empty flow": partial(command, sys.executable, "-m", __name__, classes, **own),
    }
    race(contenders, 1)  # Fills the cache, and creates the databases.
    show(
        f"A repeated sweep: {classes} classes, {each} + {each} images each",
        race(contenders, options.rounds),
    )


if __name__ == "__main__":
    empty_flow(int(sys.argv[1]))
