"""The model that training starts from, and the ones that its result is shown beside."""

from dataclasses import dataclass

import numpy as np

from outlen.common.home import bundled
from outlen.errors import OutlenError
from outlen.inference.model import prompt_hashes
from outlen.training.arrays import Flags, Ints
from outlen.training.export import VARIANTS, read_scorer
from outlen.training.scorer import Scorer
from outlen.training.settings import GENERAL, TrainOptions
from outlen.zoo.resolve import Found, resolve
from outlen.zoo.version import read_file


@dataclass(frozen=True)
class Base:
    found: Found
    scorers: dict[str, Scorer]
    hashes: Ints

    def saw(self, hashes: Ints) -> Flags:
        return np.isin(hashes, self.hashes)


def find_general(zoo: str | None) -> Found | None:
    """A team's zoo need not have a `general` of its own, so the bundled one stands in."""
    for location in (zoo, bundled("zoo")):
        try:
            return resolve(GENERAL, location)
        except OutlenError:
            continue
    return None


def open_base(settings: TrainOptions) -> Base | None:
    if settings.base is None or settings.base.lower() == "none":
        return None
    found = (settings.base == GENERAL and find_general(settings.zoo)) or resolve(settings.base, settings.zoo)
    scorers = {}
    for name in VARIANTS:
        variant = found.manifest.variants.get(name)
        scorer = variant and read_scorer(read_file(found.path, found.manifest, variant.file))
        if not scorer:
            raise OutlenError(
                f"{found.describe()} cannot be a base: its {name} variant was not made by a release of `outlen train` "
                "that this one knows. Upgrade outlen, name another --base, or use --base none."
            )
        scorers[name] = scorer
    return Base(found, scorers, prompt_hashes(found))
