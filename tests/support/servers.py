"""A team's servers as plain processes on loopback: PostgreSQL, S3, Prefect, MLflow and Ray."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import boto3
import botocore.exceptions
import httpx
import psutil

from mood.infra.cluster import ray_head
from running import MOOD, unused_port, wait_until

POSTGRES = shutil.which("initdb") or max(
    Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
)
WEED = shutil.which("weed")
# `ray start` adds a node only to a cluster that listens beyond loopback.
SECOND_NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
settings = RayParams(
    gcs_address=f"127.0.0.1:{sys.argv[1]}", node_ip_address="127.0.0.1", num_cpus=1,
    min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=int(sys.argv[2]),
)
node = Node(settings, head=False)
print("Joined")
signal.pause()
"""


def kill(process):
    with suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def answers(url, **options):
    with suppress(httpx.TransportError):
        return httpx.get(url, **options).is_success


class Team(ExitStack):
    """`settings` is the environment that a team member would have."""

    def __init__(self, root):
        super().__init__()
        self.root, self.processes = root, {}
        self.port = {
            name: unused_port()
            for name in ("sql", "s3", "prefect", "mlflow", "gcs", "jobs", "client")
        }
        self.url = {name: f"http://127.0.0.1:{port}" for name, port in self.port.items()}
        self.settings = ray_head.token_settings() | {
            "PATH": f"{Path(MOOD).parent}:{os.environ['PATH']}",
            "AWS_ACCESS_KEY_ID": "mood",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_ENDPOINT_URL": self.url["s3"],
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "MOOD_STORAGE": "s3://mood/store",
            "MLFLOW_TRACKING_URI": self.url["mlflow"],
            "PREFECT_API_URL": f"{self.url['prefect']}/api",
        }

    def start(self, name, command, user=None, **more):
        (folder := self.root / name).mkdir(exist_ok=True)
        own = {"MOOD_HOME": str(folder), "PREFECT_HOME": str(folder)}
        with (self.root / f"{name}.log").open("a") as log:
            self.processes[name] = psutil.Popen(
                list(map(str, command)),
                env=os.environ | self.settings | own | more,
                cwd=folder,
                stdout=log,
                stderr=log,
                user=user,
            )
        self.callback(kill, self.processes[name])

    def start_all(self, hidden):
        """The second Ray node cannot see the folder `hidden`, where this is run as root."""
        database, port = self._postgres(), self.port
        ports = [
            f"-{name}={unused_port()}"
            for part in ("master", "volume", "filer")
            for name in (f"{part}.port", f"{part}.port.grpc")
        ]
        ports += [f"-s3.port={port['s3']}", f"-s3.port.grpc={unused_port()}", "-s3.port.iceberg=0"]
        local = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        self.start(
            "s3", [WEED, "server", "-s3", "-dir=.", "-master.volumeSizeLimitMB=256", *local, *ports]
        )
        self.start(
            "prefect",
            [
                "prefect",
                "server",
                "start",
                "--host=127.0.0.1",
                f"--port={port['prefect']}",
                "--no-ui",
            ],
            PREFECT_SERVER_DATABASE_CONNECTION_URL=f"postgresql+asyncpg://{database}/prefect",
        )
        self.start(
            "mlflow",
            [
                "mlflow",
                "server",
                f"--port={port['mlflow']}",
                "--workers=1",
                "--artifacts-destination=s3://mood/mlflow",
            ],
            MLFLOW_BACKEND_STORE_URI=f"postgresql+psycopg2://{database}/mlflow",
        )
        self.ray_files = self.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        head = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
        head += [f"--port={port['gcs']}", f"--dashboard-port={port['jobs']}", "--num-cpus=1"]
        head += [f"--ray-client-server-port={port['client']}", f"--temp-dir={self.ray_files}"]
        head += ["--node-ip-address=127.0.0.1", "--min-worker-port=0", "--max-worker-port=0"]
        head += [f"--dashboard-agent-listen-port={unused_port()}"]
        self.start("head", head, **ray_head.head_settings())
        token = Path(self.settings["RAY_AUTH_TOKEN_PATH"]).read_text()
        wait_until(
            lambda: answers(
                f"{self.url['jobs']}/api/jobs/", headers={"Authorization": f"Bearer {token}"}
            )
        )
        hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden]
        node = [sys.executable, "-u", "-c", SECOND_NODE, port["gcs"], unused_port()]
        self.start("node", hide + node if os.geteuid() == 0 else node, **ray_head.head_settings())
        self.s3 = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=self.url["s3"],
            aws_access_key_id="mood",
            aws_secret_access_key=self.settings["AWS_SECRET_ACCESS_KEY"],
        )
        wait_until(self._made_bucket)
        wait_until(lambda: answers(f"{self.url['prefect']}/api/health"))
        wait_until(lambda: answers(f"{self.url['mlflow']}/health"))
        wait_until(lambda: "Joined" in (self.root / "node.log").read_text(), 40)

    def _made_bucket(self):
        with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return self.s3.create_bucket(Bucket="mood")

    def _postgres(self):
        user, programs = "nobody" if os.geteuid() == 0 else None, Path(POSTGRES).resolve().parent
        files = self.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        if user:
            shutil.chown(files, user)
        subprocess.run(
            [POSTGRES, "-D", files, "-U", "mood", "-A", "trust", "--no-sync"],
            user=user,
            cwd=files,
            check=True,
        )
        address = ["-h", "127.0.0.1", "-p", str(self.port["sql"])]
        self.start("sql", [programs / "postgres", "-D", files, "-k", files, *address], user)
        for name in ("prefect", "mlflow"):
            create = [programs / "createdb", "-U", "mood", *address, name]
            wait_until(lambda create=create: subprocess.run(create).returncode == 0)
        return f"mood@127.0.0.1:{self.port['sql']}"
