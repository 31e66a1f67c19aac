"""Taking a version, or one file of it, out of a zoo."""

from contextlib import suppress
from pathlib import Path

from outlen.errors import OutlenError
from outlen.model.verify import load_checked
from outlen.zoo.hashes import without_hashes
from outlen.zoo.index import INDEX
from outlen.zoo.manifest import MANIFEST
from outlen.zoo.resolve import Found
from outlen.zoo.stores.folder import write_files
from outlen.zoo.version import read_file, read_manifest, seal


def files_of(found: Found, prompt_hashes: bool) -> dict[str, bytes]:
    """All of a version's files, checked. With `prompt_hashes` they are as stored, whatever they hold."""
    manifest = found.manifest if prompt_hashes else without_hashes(found.manifest)
    files = {name: read_file(found.path, manifest, name) for name in manifest.files}
    if manifest == found.manifest:
        return files | {MANIFEST: (found.path / MANIFEST).read_bytes()}
    return seal(manifest, files)[1]


def pull(found: Found, folder: Path) -> None:
    """Copy a version into a folder. It may replace a version that was pulled there, and nothing else."""
    files = files_of(found, prompt_hashes=found.manifest.version is not None)
    if folder.resolve() == found.path.resolve():
        return
    if folder.exists() and not folder.is_dir():
        raise OutlenError(f"{folder} is a file. Give a folder as --out, or use 'outlen zoo export' for one file.")
    _check_outside_zoos(folder)
    pulled: set[str] = set()
    with suppress(OutlenError):
        if (before := read_manifest(folder)).version is not None:  # an unpublished model may be the only copy
            pulled = {*before.files, MANIFEST}
    for name, data in files.items():
        if name not in pulled and (folder / name).exists() and (folder / name).read_bytes() != data:
            raise OutlenError(f"Pulling would overwrite {folder / name}. Give a new or empty folder as --out.")
    write_files(folder, files)
    for name in pulled - set(files):
        (folder / name).unlink(missing_ok=True)


def export(found: Found, variant: str, file: Path) -> None:
    """Write one variant's ONNX file, which needs no other. A scheduler that watches it never sees half of it."""
    load_checked(found, variant)
    data = read_file(found.path, found.manifest, found.manifest.variants[variant].file)
    _check_outside_zoos(file.parent)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_files(file.parent, {file.name: data})


def _check_outside_zoos(folder: Path) -> None:
    """Refuse a folder that is a published version's place."""
    real = folder.resolve()
    if real.name.isdigit() and (real.parent.parent / INDEX).is_file():
        raise OutlenError(
            f"{folder} is a published version's place in a zoo, and those never change. Use another --out."
        )
