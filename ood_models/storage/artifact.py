"""The artifact store, which is both the cache and the way to resume.

An artifact is a folder of Parquet, safetensors or JSON files. It exists once `manifest.json`,
written last, holds the checksum of each. All I/O goes through `pyarrow.fs`, so a store is a local
path or a URI such as `s3://bucket/mood`.
"""

import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from ood_models.errors import UserError

FORMAT = 4
MANIFEST = "manifest.json"


class MissingArtifact(OSError):
    """The artifact was never finished, or a file no longer matches its checksum."""


def checksum(data: bytes) -> str:
    """The SHA-256 of `data`, in hexadecimal."""
    return hashlib.sha256(data).hexdigest()


def make_key(*inputs: Any) -> str:
    """A 24-character hash of the inputs (JSON values or dataclasses), for use as a cache key."""
    return checksum(json.dumps(inputs, default=asdict, sort_keys=True).encode())[:24]


def json_bytes(value: Any) -> bytes:
    """Serialise as indented JSON. Dataclasses become objects; NaN and infinity are refused."""
    return json.dumps(value, default=asdict, indent=2, allow_nan=False).encode()


def parquet_bytes(tables: pa.Table | Iterable[pa.Table]) -> bytes:
    """Serialise a table, or several with the same columns, as one Parquet file.

    The tables are consumed one at a time, so they need not all be in memory.
    """
    parts = iter([tables] if isinstance(tables, pa.Table) else tables)
    sink = pa.BufferOutputStream()
    first = next(parts)
    with pq.ParquetWriter(sink, first.schema, use_dictionary=False, compression="zstd") as writer:
        for part in chain([first], parts):
            writer.write_table(part)
    return sink.getvalue().to_pybytes()


@cache
def _filesystem(store: str) -> tuple[fs.FileSystem, str]:
    """The filesystem and root path of a store. Plain `s3://` URIs honour `AWS_ENDPOINT_URL`."""
    if "://" not in store:
        return fs.LocalFileSystem(), Path(store).absolute().as_posix()
    endpoint = os.environ.get("AWS_ENDPOINT_URL")
    if endpoint or "endpoint_override=" in store:
        # Otherwise the AWS SDK asks the cloud metadata address for a region and credentials.
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    if endpoint and store.startswith("s3://") and "?" not in store:
        region = os.environ.get("AWS_DEFAULT_REGION", "us-east-1")
        return fs.S3FileSystem(endpoint_override=endpoint, region=region), store[len("s3://") :]
    return fs.FileSystem.from_uri(store)


@dataclass(frozen=True)
class Artifact:
    """A reference to one artifact. It is small, and valid in any process that sees the store."""

    store: str
    key: str

    @classmethod
    def at(cls, location: str | Path) -> "Artifact":
        """The artifact in a folder or at a URI that the user named."""
        remote = "://" in str(location)
        return cls(str(location if remote else Path(location).expanduser().absolute()), "")

    def __truediv__(self, name: str) -> "Artifact":
        return Artifact(self.store, f"{self.key}/{name}".lstrip("/"))

    def location(self, name: str = "") -> str:
        """The path or URI of the artifact or one of its files, for display: no credentials."""
        scheme, remote, _ = self.store.partition("://")
        return (scheme + remote if remote else "") + self._path(name)

    def write(self, files: Mapping[str, bytes]) -> None:
        """Write the files (name to content), then the manifest that marks them as complete."""
        manifest = {"format": FORMAT, "files": {name: checksum(files[name]) for name in files}}
        for name, data in {**files, MANIFEST: json_bytes(manifest)}.items():
            self._write_file(name, data)

    def _write_file(self, name: str, data: bytes) -> None:
        """Write one file atomically: an upload appears whole, and a local file is moved in."""
        filesystem = _filesystem(self.store)[0]
        local = filesystem.type_name == "local"
        path = self._path(f".{uuid.uuid4().hex}.partial" if local else name)
        try:
            if local:
                filesystem.create_dir(self._path())
            with filesystem.open_output_stream(path, compression=None) as stream:
                stream.write(data)
            if local:
                filesystem.move(path, self._path(name))
        finally:
            if local:
                Path(path).unlink(missing_ok=True)

    def exists(self) -> bool:
        """Whether the artifact is complete and undamaged. Reads every file to check."""
        try:
            for name in self.names():
                self.read(name)
        except MissingArtifact:
            return False
        return True

    def names(self) -> list[str]:
        """The file names in the manifest."""
        return list(self.checksums())

    def read(self, name: str) -> bytes:
        """A file's content. Raises `MissingArtifact` if it is absent or fails its checksum."""
        expected = self.checksums().get(name)
        data = self._read_unchecked(name)
        if checksum(data) != expected:
            raise MissingArtifact(f"{self.location(name)} is damaged")
        return data

    def read_json(self, name: str) -> Any:
        return json.loads(self.read(name))

    def read_table(self, name: str) -> pa.Table:
        return pq.ParquetFile(pa.BufferReader(self.read(name))).read()

    def open(self, name: str) -> pa.NativeFile:
        """Open a file for random access. Its checksum is not verified: the caller must do that."""
        return _filesystem(self.store)[0].open_input_file(self._path(name))

    def filesystem_and_path(self) -> tuple[fs.FileSystem, str]:
        """The pyarrow filesystem and path, for a library that writes its own files here."""
        return _filesystem(self.store)[0], self._path()

    def delete(self) -> None:
        """Remove this artifact and all below it."""
        with suppress(FileNotFoundError):
            _filesystem(self.store)[0].delete_dir(self._path())

    def children(self) -> list["Artifact"]:
        """The artifacts directly below this key, finished or not, in name order."""
        found = _filesystem(self.store)[0].get_file_info(
            fs.FileSelector(self._path(), allow_not_found=True)
        )
        folders = [info.base_name for info in found if info.type == fs.FileType.Directory]
        return [self / name for name in sorted(folders)]

    def _path(self, name: str = "") -> str:
        """The path on the store's filesystem. A key or name with a `..` part is refused."""
        if ".." in f"{self.key}/{name}".split("/"):  # Keys and names may come from stored files.
            raise UserError(f"{self.key}/{name} points outside {_filesystem(self.store)[1]}.")
        return "/".join(filter(None, [_filesystem(self.store)[1].rstrip("/"), self.key, name]))

    def _read_unchecked(self, name: str) -> bytes:
        try:
            with self.open(name) as file:
                return file.read()
        except FileNotFoundError:
            raise MissingArtifact(f"{self.location(name)} is missing") from None

    def checksums(self) -> dict[str, str]:
        """Each file's SHA-256 from the manifest, against which `read` verifies it."""
        try:
            manifest = json.loads(self._read_unchecked(MANIFEST))
            version, files = manifest["format"], manifest["files"]
        except (ValueError, KeyError):
            raise MissingArtifact(f"{self.location(MANIFEST)} is damaged") from None
        if version > FORMAT:
            raise UserError(
                f"{self.location()} has format {version}, and this release reads up to {FORMAT}. "
                "Upgrade mood-ood."
            )
        return files
