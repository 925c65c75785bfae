"""Which column of a table holds the images, and where the paths in it lead."""

import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from ood_models.data.sources.names import IMAGES, MASKS, name_key, words
from ood_models.errors import UserError, list_names

# Column names as `name_key` gives them, in order of preference.
PATH = (
    *("path", "file", "filename", "filepath", "image", "imagepath", "imagefile", "imagefilename"),
    *("imagename", "img", "imgpath", "imgfile", "imgname", "fname", "relativepath", "relpath"),
    *("paths", "files", "filenames", "filepaths", "images", "fullpath"),
)
NOT_THE_IMAGE = (
    *MASKS,
    *("depth", "thumbnail", "thumb", "audio", "embedding", "features"),
    *("id", "uuid", "hash", "md", "sha", "checksum"),
)
BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())
TEXT = (pa.string(), pa.large_string(), pa.string_view())


def find_column(wanted: Iterable[str], columns: Iterable[str]) -> str | None:
    """The column matching the earliest of the `wanted` names, ignoring case and punctuation."""
    found = {name_key(column): column for column in reversed(list(columns))}
    return next((found[name] for name in wanted if name in found), None)


def image_column(schema: pa.Schema, file: str | Path) -> str | None:
    """The image column's name, if any: Hugging Face's `struct<bytes, path>`, binary or paths."""
    structs = [f for f in schema if pa.types.is_struct(f.type)]
    held = [f.name for f in structs if {"bytes", "path"} & set(f.type.names)]
    binary = [f.name for f in schema if f.type in BINARY]
    likely = [name for name in held + binary if not set(words(name)) & set(NOT_THE_IMAGE)]
    named = [name for name in likely if name_key(name) in IMAGES]
    found = named or [name for name in likely if name in held] or likely
    if not found and (paths := find_column(PATH, (f.name for f in schema if f.type in TEXT))):
        return paths
    if len(found := found or held) > 1:
        raise UserError(
            f"{file} has several columns of images: {list_names(found)}. "
            "Give the name image to the one to read, and to no other."
        )
    return found[0] if found else None


def path_roots(table: Path) -> list[Path]:
    """The folders to which a table's paths may be relative, the likeliest first."""
    openood = ("../../images_classic", "../../images_largescale")
    places = (".", *openood, table.stem, f"{table.stem}_images", "images", "..")
    return [(table.parent / place).resolve() for place in places]


def resolve_file(root: Path, name: str) -> Path:
    """Resolve a table's path, allowing for Windows backslashes and decomposed (macOS) accents."""
    path = root / Path(name).expanduser() if name.startswith("~/") else root / name
    if (name.isascii() and "\\" not in name) or os.path.lexists(path):
        return path
    name = name.replace("\\", "/")
    forms = (root / unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
    return next(filter(os.path.lexists, forms), root / name)
