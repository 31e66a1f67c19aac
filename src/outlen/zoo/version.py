"""One version of a model: a manifest and the files that it lists. Whatever is read here is checked first."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from outlen.common.home import is_name
from outlen.errors import OutlenError
from outlen.zoo.card import render_card
from outlen.zoo.manifest import FORMAT_VERSION, HASHES, MANIFEST, File, Manifest

CARD = "README.md"
VECTORS = "vectors.json"
REPORT = "report.html"  # in a run, and never published
CONTENTS = ("lexical19.onnx", "text.onnx", "text.weights", "request.onnx", "request.weights", VECTORS, HASHES)

# A manifest may come from anywhere, so these bound what it can make a client fetch.
MAX_MANIFEST_BYTES = 4 << 20
MAX_VERSION_BYTES = 256 << 20
MAX_FILES = 32

REPAIR = "Restore it from a copy, or pull, publish or train the model again."
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)

T = TypeVar("T")


class _Header(msgspec.Struct):
    format_version: int


def sha256(data: bytes) -> str:
    """The SHA-256 hash in hexadecimal."""
    return hashlib.sha256(data).hexdigest()


def encode(value: object) -> bytes:
    """A manifest or an index as the bytes of its file."""
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"


def decode(data: bytes, kind: type[T], where: str) -> T:
    """Parse a manifest or an index. The format version comes first, since a newer one may change everything else."""
    data = data.removeprefix(b"\xef\xbb\xbf")
    try:
        found = msgspec.json.decode(data, type=_Header).format_version
        if found > FORMAT_VERSION:
            raise OutlenError(
                f"{where} has format version {found}, and this outlen reads up to {FORMAT_VERSION}. Upgrade outlen."
            )
        if found < 1:
            raise ValueError(f"there is no format version {found}")
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise OutlenError(f"{where} is damaged, or is not outlen's ({error}). {REPAIR}") from error


def parse_manifest(data: bytes, where: str) -> Manifest:
    """Read a manifest's bytes, and refuse one that is unsafe or incomplete. `where` names it in an error."""
    if len(data) > MAX_MANIFEST_BYTES:
        raise OutlenError(f"{where} is over {MAX_MANIFEST_BYTES >> 20} MiB, too large for a manifest. {REPAIR}")
    manifest = decode(data, Manifest, where)
    if problem := _problem(manifest):
        raise OutlenError(f"{where} is refused: {problem}. {REPAIR}")
    return manifest


def _problem(manifest: Manifest) -> str | None:
    if not is_name(manifest.name):
        return f"{manifest.name!r} is not a valid model name"
    if len(manifest.files) > MAX_FILES:
        return f"it lists {len(manifest.files)} files, and the limit is {MAX_FILES}"
    for name, file in manifest.files.items():
        if not is_name(name) or name.lower() == MANIFEST or _WINDOWS_DEVICE.fullmatch(name):
            return f"{name!r} is not a plain file name inside the version's folder"
        if file.size < 0:
            return f"{name} has a negative size"
    if (total := sum(file.size for file in manifest.files.values())) > MAX_VERSION_BYTES:
        return f"its files come to {total:,} bytes, and the limit is {MAX_VERSION_BYTES >> 20} MiB"
    if manifest.default_variant not in manifest.variants:
        return f"its default variant {manifest.default_variant!r} is not among its variants"
    for name, variant in manifest.variants.items():
        for needed in (variant.file, variant.weights or variant.file):
            if needed not in manifest.files:
                return f"variant {name!r} needs {needed!r}, which has no hash"
    return None


def read_up_to(path: Path, limit: int) -> bytes:
    """Read a file, to at most one byte over the limit, so that the caller can tell one that is too long."""
    if not path.is_file():  # a pipe or a device would block or never end
        raise FileNotFoundError(2, "No such file", str(path))
    with path.open("rb") as file:
        return file.read(min(limit, path.stat().st_size) + 1)


def read_manifest(folder: Path) -> Manifest:
    """The manifest of the version in a folder."""
    try:
        data = read_up_to(folder / MANIFEST, MAX_MANIFEST_BYTES)
    except FileNotFoundError:
        problem = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise OutlenError(
            f"{folder} is not a model's folder: {problem}. Give the folder that 'outlen train' printed, "
            "or a version's folder such as zoo/recipes/1."
        ) from None
    return parse_manifest(data, str(folder / MANIFEST))


def check_file(data: bytes, expected: File, where: str) -> bytes:
    """Return a file's bytes if they have the size and the hash that its manifest gives."""
    if len(data) != expected.size:
        actual = "more" if len(data) > expected.size else f"{len(data):,}"
        raise OutlenError(
            f"{where} is damaged: it cannot match its hash, since the manifest gives {expected.size:,} bytes "
            f"and it has {actual}. {REPAIR}"
        )
    if (actual := sha256(data)) != expected.sha256:
        raise OutlenError(
            f"{where} is damaged: its SHA-256 hash starts {actual[:12]}, "
            f"and the manifest's starts {expected.sha256[:12]}. {REPAIR}"
        )
    return data


def read_file(folder: Path, manifest: Manifest, name: str) -> bytes:
    """The bytes of one of a version's files, checked against the manifest."""
    if name not in manifest.files:
        raise OutlenError(f"The manifest in {folder} does not list {name}. {REPAIR}")
    try:
        data = read_up_to(folder / name, manifest.files[name].size)
    except FileNotFoundError:
        raise OutlenError(f"{folder / name} is missing. {REPAIR}") from None
    return check_file(data, manifest.files[name], str(folder / name))


def seal(manifest: Manifest, files: Mapping[str, bytes]) -> tuple[Manifest, dict[str, bytes]]:
    """Assemble a version: hash its files into the manifest, and write the card and manifest.json.

    An earlier card or manifest among `files` is replaced, so to change a version, seal its files with a new manifest.
    Returns the finished manifest, and all files in the order to store them: the card first, and manifest.json last.
    """
    contents = {name: data for name, data in files.items() if name not in (CARD, MANIFEST)}
    listed = {name: File(sha256(data), len(data)) for name, data in sorted(contents.items())}
    # Through JSON and back, so that the card sees what a reader will: NaN becomes null, for one.
    manifest = parse_manifest(encode(replace(manifest, files=listed)), "The new manifest")
    card = render_card(manifest).encode()
    manifest = replace(manifest, files=listed | {CARD: File(sha256(card), len(card))})
    return manifest, {CARD: card, **contents, MANIFEST: encode(manifest)}


def write_version(folder: Path, manifest: Manifest) -> Manifest:
    """Hash the model's files that are in the folder, then write the card and the manifest beside them."""
    contents = {name: (folder / name).read_bytes() for name in CONTENTS if (folder / name).is_file()}
    manifest, files = seal(manifest, contents)
    for name in (CARD, MANIFEST):
        (folder / name).write_bytes(files[name])
    return manifest


def identity(manifest: Manifest) -> str:
    """A hash of all that affects predictions. Training twice on the same data and seed gives the same one."""
    # A weights file is made from its ONNX file and the scales, so it adds nothing.
    variants = {name: (_settings(one), manifest.files[one.file].sha256) for name, one in manifest.variants.items()}
    parts = (variants, manifest.default_variant, manifest.thresholds, _settings(manifest.scales))
    return sha256(msgspec.json.encode(parts, order="deterministic"))


def _settings(value: object) -> object:
    """A struct without the fields that have their defaults, so that adding a field changes no model's identity."""
    if not isinstance(value, msgspec.Struct):
        return value
    given = ((field, getattr(value, field.name)) for field in msgspec.structs.fields(value))
    return {field.name: _settings(item) for field, item in given if item not in (field.default, {})}
