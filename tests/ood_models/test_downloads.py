import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ood_models.data.catalog import CATALOG
from ood_models.data.downloads import Download
from ood_models.errors import UserError
from ood_models.progress import silent

CONTENT = bytes(range(256)) * 4000
CHECKSUM = f"sha256:{hashlib.sha256(CONTENT).hexdigest()}"


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests.append(self.path)
            body = CONTENT if self.path in ("/good", "/cut") else b"<html>Sign in</html>"
            self.send_response(404 if self.path == "/absent" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:500_000] if self.path == "/cut" else body)

    with HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.requests, served.url = [], f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def test_a_file_is_downloaded_once(server, tmp_path):
    download = Download(f"{server.url}/good", "file", CHECKSUM)
    assert download.fetch(tmp_path).read_bytes() == download.fetch(tmp_path).read_bytes() == CONTENT
    assert server.requests == ["/good"]


@pytest.mark.parametrize("path", ["error-page", "cut", "absent"])
def test_a_bad_download_caches_nothing_and_says_where_to_put_the_file(server, tmp_path, path):
    download = Download(f"{server.url}/{path}", "file", CHECKSUM)
    with pytest.raises(UserError, match=f"save it as {tmp_path / 'file'}"):
        download.fetch(tmp_path)
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").write_bytes(CONTENT)
    assert download.fetch(tmp_path) == tmp_path / "file"


def test_cifar_is_fetched_at_its_pinned_revision(server, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
    with pytest.raises(UserError, match="wrong checksum"):
        CATALOG["cifar10"].fetch(tmp_path, silent)
    assert server.requests == [
        "/datasets/uoft-cs/cifar10/resolve/0b2714987fa478483af9968de7c934580d0bb9a2"
        "/plain_text/train-00000-of-00001.parquet"
    ]
