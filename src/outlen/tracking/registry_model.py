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
        prompts = model_input.iloc[:, 0]
        if isinstance(prompts.name, str) and "prompt" not in prompts.name.lower():
            raise ValueError(
                f"MLflow passes on only a table's first column, which is {prompts.name!r}. "
                "Give a list of prompts, or a table whose first column is 'prompt'."
            )
        if len(prompts) == 1 and not isinstance(prompts.iloc[0], str):
            prompts = prompts.explode(ignore_index=True)  # MLflow makes one row of {"prompt": [...]}
        found = [self.model.predict("" if pd.isna(prompt) else prompt) for prompt in prompts]
        return pd.DataFrame(
            [(one.label, list(one.probabilities), one.expected_tokens, one.p90_tokens) for one in found],
            columns=["label", "probabilities", "expected_tokens", "p90_tokens"],
            index=prompts.index,
        )


set_model(AnswerLength())
