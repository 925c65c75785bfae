"""Who is sent the workspace's secret, and what goes through a proxy."""

import os
import threading
from base64 import b64encode
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
import requests

from mood.infra import workspace
from mood.infra.services import prefect_server, proxies


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    kept = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    monkeypatch.setattr(os, "environ", kept | {"MOOD_HOME": str(tmp_path)})


@pytest.fixture
def server():
    """Answers every request, and notes its path and credentials."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.seen.append((self.path, self.headers["Authorization"]))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.seen, served.url = [], f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


@pytest.mark.parametrize(
    ("named", "served_by_up", "given", "sent"),
    [
        (True, None, None, None),
        (True, None, "theirs", "theirs"),
        (True, None, "secret", None),  # a shell into which `mood up`'s line was once pasted
        (False, False, None, None),  # `mood up` itself was pointed at the user's server
        (False, True, None, "secret"),
        (True, True, None, "secret"),
    ],
)
def test_only_our_own_prefect_is_sent_the_secret(server, named, served_by_up, given, sent):
    from prefect.settings import PREFECT_API_AUTH_STRING, temporary_settings

    url = f"{server.url}/api"
    given, sent = (workspace.secret() if each == "secret" else each for each in (given, sent))
    os.environ |= {"PREFECT_API_URL": url} if named else {}
    up = nullcontext() if served_by_up is None else prefect_server.publish_api(url, served_by_up)
    with up, temporary_settings({PREFECT_API_AUTH_STRING: given}), prefect_server.prefect_api():
        assert os.environ.get("PREFECT_API_AUTH_STRING") == sent
    assert {header for _, header in server.seen} == {
        sent and f"Basic {b64encode(sent.encode()).decode()}"
    }
    assert "PREFECT_API_AUTH_STRING" not in os.environ


def test_a_server_announced_on_another_host_is_not_ours():
    url = "http://127.0.0.1:4200/api"
    assert not prefect_server.Announcement(url, "another host").is_ours(url)


@pytest.mark.parametrize("get", [httpx.get, requests.get])
def test_loopback_is_reached_directly_and_other_hosts_through_the_proxy(server, get):
    os.environ |= {"ALL_PROXY": server.url, "NO_PROXY": "127.0.0.10"}
    assert proxies.bypass_for_loopback()["no_proxy"] == "127.0.0.10,127.0.0.1,localhost,::1"
    for url in (server.url, server.url.replace("127.0.0.1", "localhost"), "http://data.invalid"):
        get(f"{url}/file")
    assert [path for path, _ in server.seen] == ["/file", "/file", "http://data.invalid/file"]


@pytest.mark.parametrize("scheme", ["socks5", "socks5h", "socks"])
def test_a_socks_proxy_does_not_stop_a_local_client(server, scheme):
    os.environ["ALL_PROXY"] = server.url.replace("http", scheme)
    proxies.bypass_for_loopback()
    assert httpx.get(server.url).is_success
