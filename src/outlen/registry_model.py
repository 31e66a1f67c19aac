"""The MLflow model. MLflow stores this file as it is and runs it on loading, so nothing is pickled.

Copies of it live on in registries, so it may use only outlen's public names.
"""

from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel

import outlen


class AnswerLength(PythonModel):
    def load_context(self, context: Any) -> None:
        self.model = outlen.load(context.artifacts["version"])

    def predict(self, context: Any, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        found = [self.model.predict(prompt if isinstance(prompt, str) else "") for prompt in model_input["prompt"]]
        return pd.DataFrame(
            [(one.label, list(one.probabilities), one.expected_tokens, one.p90_tokens) for one in found],
            columns=["label", "probabilities", "expected_tokens", "p90_tokens"],
            index=model_input.index,
        )


set_model(AnswerLength())
