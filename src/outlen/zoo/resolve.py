"""From what a user calls a model to a checked folder on this machine."""

from dataclasses import dataclass
from pathlib import Path

from outlen.zoo.manifest import Manifest
from outlen.zoo.version import read_manifest


@dataclass(frozen=True)
class Found:
    path: Path
    manifest: Manifest

    def describe(self) -> str:
        return f"{self.manifest.name} from the folder {self.path}"


def resolve(ref: str, zoo: str | None = None) -> Found:
    return Found(Path(ref), read_manifest(Path(ref)))
