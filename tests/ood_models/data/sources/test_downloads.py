import hashlib
import io
import shutil
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from ood_models.data.datasets import TEST, Source, locate, open_images
from ood_models.data.decoding.decode import decode
from ood_models.data.sources import downloads
from ood_models.data.sources.catalog import CATALOG
from ood_models.data.sources.downloads import Download
from ood_models.errors import UserError
from ood_models.progress import silent
from samples import flat_folder

CONTENT = bytes(range(256)) * 4000
CHECKSUM = f"sha256:{hashlib.sha256(CONTENT).hexdigest()}"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(downloads, "RETRY_SECONDS", (0, 0, 0))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests.append(self.path)
            path = served.faults.pop(0) if served.faults else self.path
            body = CONTENT if path in ("/good", "/cut") else b"<html>Sign in</html>"
            self.send_response({"/absent": 404, "/busy": 503}.get(path, 200))
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:500_000] if path == "/cut" else body)

    with HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.requests, served.faults = [], []
        served.url = f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def test_a_file_is_downloaded_once(server, tmp_path):
    download = Download(f"{server.url}/good", "file", CHECKSUM)
    assert download.fetch(tmp_path).read_bytes() == download.fetch(tmp_path).read_bytes() == CONTENT
    assert server.requests == ["/good"]


def test_passing_faults_are_tried_again(server, tmp_path):
    server.faults = ["/cut", "/busy", "/error-page"]
    assert Download(f"{server.url}/good", "file", CHECKSUM).fetch(tmp_path).read_bytes() == CONTENT
    assert len(server.requests) == 4


@pytest.mark.parametrize("path", ["error-page", "cut", "absent"])
def test_a_bad_download_caches_nothing_and_says_where_to_put_the_file(server, tmp_path, path):
    download = Download(f"{server.url}/{path}", "file", CHECKSUM)
    with pytest.raises(UserError, match=f"save it as {tmp_path / 'file'}"):
        download.fetch(tmp_path)
    assert not list(tmp_path.iterdir())
    assert len(server.requests) == (1 if path == "absent" else 4)
    (tmp_path / "file").write_bytes(CONTENT)
    assert download.fetch(tmp_path) == tmp_path / "file"


def test_cifar_is_fetched_at_its_pinned_revision(server, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
    with pytest.raises(UserError, match="wrong checksum"):
        CATALOG["cifar10"].fetch(tmp_path, silent)
    assert server.requests == 4 * [
        "/datasets/uoft-cs/cifar10/resolve/0b2714987fa478483af9968de7c934580d0bb9a2"
        "/plain_text/train-00000-of-00001.parquet"
    ]


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_an_archive_placed_by_hand_is_unpacked_once(tmp_path, kind):
    flat_folder(tmp_path / "content/set/images", 0, 3)
    archive = Path(shutil.make_archive(tmp_path / "data/set", kind, tmp_path / "content"))
    download = Download(
        "unused", archive.name, f"md5:{hashlib.md5(archive.read_bytes()).hexdigest()}"
    )
    folder = download.unpack("set/images", archive.parent)
    archive.unlink()
    assert download.unpack("set/images", archive.parent) == folder
    assert len(open_images(Source("set", folder), TEST)) == 3


def tar_of(path, *members):
    with tarfile.open(path, "w") as tar:
        for name, kind, target in members:
            info = tarfile.TarInfo(name)
            info.type, info.linkname, info.mode = kind, target, 0o4777
            info.size = 4 if info.isfile() else 0
            tar.addfile(info, io.BytesIO(b"data"))
    return path


def test_an_archive_gives_plain_files_only(tmp_path):
    members = [("/a", tarfile.REGTYPE, ""), ("d/b", tarfile.REGTYPE, "")]
    members += [("c", tarfile.SYMTYPE, "d/b"), ("pipe", tarfile.FIFOTYPE, "")]
    downloads.extract(tar_of(tmp_path / "set.tar", *members), out := tmp_path / "out")
    assert sorted(path.name for path in out.rglob("*")) == ["a", "b", "c", "d"]
    for file in (out / "a", out / "d/b", out / "c"):
        assert (file.read_bytes(), file.lstat().st_mode & 0o7111) == (b"data", 0)


@pytest.mark.parametrize(
    "member",
    [("../a", tarfile.REGTYPE, ""), ("a", tarfile.SYMTYPE, ".."), ("a", tarfile.LNKTYPE, "../x")],
)
def test_a_member_that_points_outside_is_refused(tmp_path, member):
    with pytest.raises(UserError, match="points outside"):
        downloads.extract(tar_of(tmp_path / "set.tar", member), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["set.tar"]


def test_svhns_matlab_file_becomes_images(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3, 2), dtype=np.uint8)
    savemat(file := tmp_path / "test.mat", {"X": pixels, "y": [[10], [4]]})
    monkeypatch.setattr(Download, "fetch", lambda *_: file)
    images = open_images(locate("svhn", tmp_path), TEST)
    assert images.classes == ("0", "4")
    np.testing.assert_array_equal(decode(list(images.encoded())[1]), pixels[..., 1])
