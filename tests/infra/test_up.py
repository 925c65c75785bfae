"""`mood up --ray` with real servers, driven by the very lines that it prints."""

import ipaddress
import re
import shlex
import signal
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import httpx
import psutil
import pytest

import running
from mood.infra import prefect_server
from samples import class_folders

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    root = tmp_path_factory.mktemp("up")
    home, output = root / "home", root / "output"
    ports = {name: running.unused_port() for name in ("prefect", "mlflow", "ray")}
    flags = [f"--{name}-port={port}" for name, port in ports.items()]
    process = running.start(home, "up", "--ray", *flags, output=output)
    try:
        running.wait_until(lambda: "Ready" in output.read_text() or process.poll() is not None)
        assert process.poll() is None, output.read_text()
        urls = {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
        data = class_folders(root / "data")
        yield SimpleNamespace(
            home=home, text=output.read_text(), data=data, process=process, **urls
        )
        started = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.send_signal(signal.SIGINT)
    assert process.wait(120) == 0
    running.wait_until(lambda: not any(map(alive, started)), 10)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def paste(up, containing, old, new):
    line = re.search(f".*{containing}.*", up.text)[0]
    assert old in line
    command = line.replace(old, new)
    return subprocess.run(command, shell=True, capture_output=True, text=True, timeout=400)


def runs_in_the_ui(up, normal_class):
    query = {"experiment_ids": ["1"], "filter": f"params.classes = '{normal_class}'"}
    return httpx.post(f"{up.mlflow}/api/2.0/mlflow/runs/search", json=query).json()["runs"]


def test_the_deployment_runs(up, backbone):
    words = f"dataset={up.data} --param backbone={backbone} --param classes=red"
    done = paste(up, "deployment run", "dataset=digits --param preset=fast", words)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [run["info"]["status"] for run in runs_in_the_ui(up, "red")] == ["FINISHED"] * 2
    logs = httpx.post(f"{up.prefect}/api/logs/filter", json={}).text
    assert f"Storage: {up.home}/store" in logs


def test_the_ray_job_runs_and_reports_to_the_same_servers(up, backbone):
    words = shlex.join([str(up.data), "--backbone", str(backbone), "--classes", "blue"])
    done = paste(up, "job submit", "digits --preset fast", words)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "mean one-class AUROC" in done.stdout
    assert "Starting Prefect" not in done.stdout
    assert [run["info"]["status"] for run in runs_in_the_ui(up, "blue")] == ["FINISHED"] * 2


def test_both_uis_are_served(up):
    for url in (up.prefect, up.mlflow):
        assert "<html" in httpx.get(url, follow_redirects=True).text


def test_everything_listens_on_loopback_only(up):
    listening = [
        ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
        for process in psutil.Process(up.process.pid).children(recursive=True)
        if alive(process)
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(listening) > 3
    assert all(address.is_loopback for address in listening)


def test_other_web_pages_and_clients_without_the_token_are_kept_out(up):
    answer = httpx.get(f"{up.prefect}/api/health", headers={"Origin": "https://other.example"})
    assert "access-control-allow-origin" not in answer.headers
    assert httpx.get(f"{up.ray}/api/jobs/").status_code == 401


def test_a_second_up_and_a_taken_port_are_refused(up, tmp_path):
    assert "already running" in running.mood(up.home, "up").stderr
    done = running.mood(tmp_path, "up", "--prefect-port", up.prefect.rpartition(":")[2])
    assert done.returncode == 2
    assert "Pick another with --prefect-port" in done.stderr


def test_a_server_out_of_reach_is_blamed_on_whatever_named_it(tmp_path, monkeypatch, backbone):
    url = f"http://127.0.0.1:{running.unused_port()}/api"
    words = tmp_path, "sweep", "digits", "--backbone", backbone
    assert "unset PREFECT_API_URL" in running.mood(*words, PREFECT_API_URL=url).stderr
    monkeypatch.setenv("MOOD_HOME", str(tmp_path))
    with prefect_server.announced(url):
        assert "`mood up` is using this workspace" in running.mood(*words).stderr
