"""The model card, written from the manifest."""

from outlen.zoo.manifest import Manifest


def render_card(manifest: Manifest) -> str:
    return f"# {manifest.name}\n"
