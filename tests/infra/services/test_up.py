"""`mood up --ray` with real servers, driven by the very lines that it prints."""

import ipaddress
import os
import re
import select
import shlex
import signal
import socket
import subprocess
from base64 import b64encode
from contextlib import suppress
from types import SimpleNamespace

import httpx
import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import running
from mood.infra.services import prefect_server
from samples import class_folders

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def proxy():
    """A SOCKS proxy's address. It never answers, so a client that used it would fail."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"socks5://127.0.0.1:{listener.getsockname()[1]}"
        yield dict.fromkeys(("ALL_PROXY", "http_proxy", "https_proxy"), url)
        assert not select.select([listener], [], [], 0)[0], "something connected to the proxy"


@pytest.fixture(scope="module")
def up(tmp_path_factory, proxy):
    root = tmp_path_factory.mktemp("up")
    home, output = root / "home", root / "output"
    ports = {name: running.unused_port() for name in ("prefect", "mlflow", "ray")}
    flags = [f"--{name}-port={port}" for name, port in ports.items()]
    process = running.start(home, "up", "--ray", *flags, output=output, **proxy)
    try:
        running.wait_until(lambda: "Ready" in output.read_text() or process.poll() is not None)
        assert process.poll() is None, output.read_text()
        urls = {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
        data, secret = class_folders(root / "data"), (home / "secret/token").read_text()
        with httpx.Client(headers={"Authorization": f"Bearer {secret}"}) as owner:
            known = {"home": home, "data": data, "secret": secret, "owner": owner, "proxy": proxy}
            yield SimpleNamespace(text=output.read_text(), process=process, **known, **urls)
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
    command = re.search("export .*", up.text)[0] + "\n" + line.replace(old, new)
    return subprocess.run(
        command, shell=True, env=os.environ | up.proxy, capture_output=True, text=True, timeout=400
    )


def runs_in_the_ui(up, normal_class):
    query = {"experiment_ids": ["1"], "filter": f"params.classes = '{normal_class}'"}
    return up.owner.post(f"{up.mlflow}/api/2.0/mlflow/runs/search", json=query).json()["runs"]


def test_the_deployment_runs(up, backbone):
    words = f"dataset={up.data} --param backbone={backbone} --param classes=red"
    done = paste(up, "deployment run", "dataset=digits --param preset=fast", words)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [run["info"]["status"] for run in runs_in_the_ui(up, "red")] == ["FINISHED"] * 2
    logs = up.owner.post(f"{up.prefect}/api/logs/filter", json={}).text
    assert f"Storage: {up.home}/store" in logs


@pytest.mark.slow
def test_the_ray_job_runs_and_reports_to_the_same_servers(up, backbone):
    words = shlex.join([str(up.data), "--backbone", str(backbone), "--classes", "blue"])
    done = paste(up, "job submit", "digits --preset fast", words)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "mean one-class AUROC" in done.stdout
    assert "Starting Prefect" not in done.stdout
    assert [run["info"]["status"] for run in runs_in_the_ui(up, "blue")] == ["FINISHED"] * 2


def link(up, name):
    return re.search(f"{name} UI +(.+)", up.text)[1]


@pytest.mark.parametrize(
    ("name", "path"), [("Prefect", "/api/admin/version"), ("MLflow", "/version")]
)
def test_each_link_signs_a_browser_in(up, name, path):
    origin = getattr(up, name.lower())
    with httpx.Client(follow_redirects=True) as browser:
        assert browser.get(f"{origin}/?token=wrong").status_code == 401
        page = browser.get(link(up, name))
        assert "<html" in page.text
        assert "HttpOnly" in page.history[0].headers["set-cookie"]
        assert browser.get(origin + path, headers={"Origin": origin}).status_code == 200
        for other_page in ({"Origin": "http://127.0.0.1:1"}, {"Sec-Fetch-Site": "same-site"}):
            assert browser.get(origin + path, headers=other_page).status_code == 401
        followed = {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "document"}
        assert "<html" in browser.get(origin, headers=followed).text
        assert browser.post(origin + path, headers=followed).status_code == 401
        assert httpx.get(origin, headers=followed).status_code == 401


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}])
def test_clients_without_the_secret_are_turned_away(up, headers):
    for url in (f"{up.prefect}/api/flow_runs/filter", f"{up.mlflow}/api/2.0/mlflow/runs/search"):
        assert httpx.post(url, json={}, headers=headers).status_code == 401
    assert httpx.get(f"{up.ray}/api/jobs/", headers=headers).status_code in (401, 403)
    for path in ("events/in", "events/out", "logs/out"):
        with pytest.raises(InvalidStatus, match="403"):
            connect(f"ws{up.prefect[4:]}/api/{path}", additional_headers=headers).close()


def test_the_secret_is_in_one_private_file_and_nowhere_else(up):
    forms = up.secret, b64encode(up.secret.encode()).decode(), link(up, "Prefect").split("=")[1]
    files = [path for path in up.home.rglob("*") if path.is_file()]
    holding = [path for path in files if any(form.encode() in path.read_bytes() for form in forms)]
    assert holding == [up.home / "secret/token"]
    arguments = str([process.cmdline() for process in running.processes_of(up.home)])
    assert not any(form in arguments for form in forms)
    assert up.secret not in up.text
    assert all(path.stat().st_mode & 0o077 == 0 for path in (up.home, *up.home.iterdir()))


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


def test_a_second_up_and_a_taken_port_are_refused(up, tmp_path):
    assert "already running" in running.mood(up.home, "up").stderr
    done = running.mood(tmp_path, "up", "--prefect-port", up.prefect.rpartition(":")[2])
    assert done.returncode == 2
    assert "Pick another with --prefect-port" in done.stderr


@pytest.mark.slow
def test_a_server_out_of_reach_is_blamed_on_whatever_named_it(tmp_path, monkeypatch, backbone):
    url = f"http://127.0.0.1:{running.unused_port()}/api"
    words = tmp_path, "sweep", "digits", "--backbone", backbone
    assert "unset PREFECT_API_URL" in running.mood(*words, PREFECT_API_URL=url).stderr
    monkeypatch.setenv("MOOD_HOME", str(tmp_path))
    with prefect_server.publish_api(url, ours=True):
        assert "`mood up` is using this workspace" in running.mood(*words).stderr
