"""The report's way in, until it reads an `Evaluation`."""

from dataclasses import asdict
from typing import Any

from outlen.evaluation.assess import assess
from outlen.evaluation.predictions import Predictions


def evaluate(predictions: Predictions) -> dict[str, Any]:
    return asdict(assess(predictions))
