"""Fit, tune, export and track."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from outlen.common.classes import THRESHOLDS, Thresholds
from outlen.errors import needs_extra
from outlen.traces.select import select_traces
from outlen.training.settings import TRIALS, Run, TrainOptions

_Path = str | os.PathLike[str]


def train(
    files: _Path | Iterable[_Path] = (),
    *,
    domain: str = "general",
    where: Sequence[str] = (),
    base: _Path | None = "general",
    trials: int = TRIALS,
    seed: int = 0,
    out: _Path | None = None,
    thresholds: Thresholds = THRESHOLDS,
    zoo: _Path | None = None,
    storage: str | None = None,
    study: str | None = None,
) -> Run:
    """Do what `outlen train` does, without printing. `base=None` starts from scratch.

    The result has `.path` and `.manifest`, and can be given to `outlen.load`.
    """
    settings = TrainOptions(
        domain=domain,
        base=None if base is None else os.fspath(base),
        trials=trials,
        seed=seed,
        thresholds=thresholds,
        zoo=None if zoo is None else os.fspath(zoo),
        storage=storage,
        study=study,
    )
    with needs_extra("train"):
        from outlen.training.run import run
    paths = [Path(files)] if isinstance(files, str | os.PathLike) else [Path(file) for file in files]
    selection = select_traces(paths, domain, [where] if isinstance(where, str) else where)
    return run(selection.traces, settings, None if out is None else Path(out), notes=selection.notes)
