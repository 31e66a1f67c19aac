"""XGBoost trees: fitting them, and turning them into an ONNX node."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import xgboost
from onnxmltools import convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType

from outlen.evaluation.metrics import Flags, Floats, Ints
from outlen.model.engines.runtimes import onnx_session
from outlen.model.graph.builder import OPSETS, Graph
from outlen.zoo.manifest import Tensor

BUDGET = 240
"""The most comparisons that new trees may make for one prediction from a prompt alone: rounds times depth."""
REQUEST_BUDGET = 720
"""The same for a whole request, whose features interact far more. A base's trees may add as many again."""
_DEEPEST = 6
_CLASS_ROUNDS, _CLASS_DEPTH = 10, 3

# XGBoost puts a threshold exactly on a value that it saw, and runtimes differ in the last bit of a logarithm. So the
# trees are fitted on a grid, and the exported thresholds lie midway between its points.
_GRID = 1024


@dataclass(frozen=True)
class TreeSettings:
    """What tuning searches. The defaults make many unlike, cautious trees, which do no harm even on 100 examples."""

    depth: int = 4
    rounds: int = 60
    rate: float = 0.05
    leaf_weight: float = 5.0
    column_share: float = 0.5  # of the features, for each split
    linear_share: float = 1.0  # of the target that is left to the linear part; below 1 the trees relearn the rest

    def for_requests(self) -> "TreeSettings":
        """Deeper, with more rounds and a smaller share of its many features, so that one trial tunes every variant."""
        depth = min(self.depth + 1, _DEEPEST)
        rounds = min(self.rounds * 3 // 2, REQUEST_BUDGET // depth)
        return replace(self, depth=depth, rounds=rounds, column_share=0.4 * self.column_share)


def _matrix(features: Floats, **known: Any) -> xgboost.DMatrix:
    """The features, rounded to the grid, with any labels and weights."""
    return xgboost.DMatrix(np.floor(features.astype(np.float64) * _GRID + 0.5) / _GRID, nthread=1, **known)


def _common(seed: int) -> dict[str, Any]:
    # One thread: it gives the same trees with any number of cores, and does not stall beside a busy LLM.
    return {
        "nthread": 1,
        "seed": seed,
        "base_score": 0.0,
        "max_bin": 64,
        "subsample": 0.6,
    }


def fit_regressor(
    features: Floats, target: Floats, weight: Floats, settings: TreeSettings, seed: int, rising: Sequence[bool] = ()
) -> xgboost.Booster:
    """Fit the trees that correct a score. It never falls as a feature that is flagged in `rising` grows."""
    shape: dict[str, Any] = {
        "max_depth": settings.depth,
        "eta": settings.rate,
        "min_child_weight": settings.leaf_weight,
    }
    shape |= {"colsample_bynode": settings.column_share, "lambda": 30}
    if any(rising):
        shape["monotone_constraints"] = tuple(map(int, rising))
    return xgboost.train(_common(seed) | shape, _matrix(features, label=target, weight=weight), settings.rounds)


def fit_classifier(
    features: Floats, classes: Ints, weight: Floats, settings: TreeSettings, seed: int
) -> xgboost.Booster:
    """Fit a few shallow trees for the three classes' margins."""
    shape = {"max_depth": _CLASS_DEPTH, "eta": 0.35, "min_child_weight": settings.leaf_weight / 4, "lambda": 5}
    task = {"objective": "multi:softprob", "num_class": 3}
    data = _matrix(features, label=classes, weight=weight)
    return xgboost.train(_common(seed) | shape | task, data, _CLASS_ROUNDS)


def margins(booster: xgboost.Booster, features: Floats, rows: Flags | slice = slice(None)) -> Floats:
    """The trees' raw outputs for these rows, before any softmax."""
    return np.asarray(booster.predict(_matrix(features[rows]), output_margin=True))


@dataclass(frozen=True)
class Forest:
    """The attributes of a TreeEnsembleRegressor, and the booster that they came from, unless they are a base's."""

    attributes: dict[str, Any]
    booster: xgboost.Booster | None = None

    @classmethod
    def of_node(cls, node: onnx.NodeProto) -> "Forest":
        return cls({item.name: onnx.helper.get_attribute_value(item) for item in node.attribute})

    @classmethod
    def of_booster(cls, booster: xgboost.Booster, targets: int) -> "Forest":
        """Convert XGBoost's trees, which have `targets` outputs."""
        signature = [("features", FloatTensorType([None, booster.num_features()]))]
        converted = convert_xgboost(booster, initial_types=signature, target_opset=min(15, OPSETS[""]))
        found = cls.of_node(converted.graph.node[0]).attributes
        # A classifier's margins are wanted before its softmax, so its leaves are read as a regressor's.
        kept = {
            k.replace("class_", "target_"): v for k, v in found.items() if k.startswith(("nodes_", "class_", "target_"))
        }
        kept["nodes_values"] = [round(value * _GRID) / _GRID - 0.5 / _GRID for value in kept["nodes_values"]]
        del kept["nodes_missing_value_tracks_true"]  # no feature is ever missing, and the check costs time
        return cls(kept | {"n_targets": targets}, booster)

    def scaled(self, factor: float) -> "Forest":
        return Forest(self.attributes | {"target_weights": [factor * w for w in self.attributes["target_weights"]]})

    def renumbered(self, places: Sequence[int]) -> "Forest":
        """The same trees, for features that have moved to these places."""
        return Forest(
            self.attributes | {"nodes_featureids": [places[at] for at in self.attributes["nodes_featureids"]]}
        )

    @property
    def count(self) -> int:
        return int(max(self.attributes["nodes_treeids"])) + 1

    def after(self, score: "Sequence[Forest]") -> "Forest":
        """One ensemble, with the sum of `score` as its first target and this one's next. Every node costs time."""
        joined: dict[str, list[Any]] = {name: [] for name in self._lists()}
        count = 0
        for forest in (*score, self):
            shifts = {"nodes_treeids": count, "target_treeids": count, "target_ids": int(forest is self)}
            for name, values in joined.items():
                found = forest.attributes[name]
                values += [value + shifts[name] for value in found] if name in shifts else found
            count += forest.count
        return Forest({**joined, "n_targets": 1 + self.attributes["n_targets"]})

    def first_target(self) -> "Forest | None":
        """The `score` that `after` was given, as one ensemble."""
        leaves = self.attributes["target_ids"].count(0)
        trees = set(self.attributes["target_treeids"][:leaves])
        nodes = sum(tree in trees for tree in self.attributes["nodes_treeids"])
        kept = {
            name: values[: nodes if name.startswith("nodes_") else leaves] for name, values in self._lists().items()
        }
        return Forest(kept | {"n_targets": 1}) if leaves else None

    def _lists(self) -> dict[str, list[Any]]:
        return {name: values for name, values in self.attributes.items() if name != "n_targets"}

    def add_to(self, g: Graph, features: str, name: str) -> str:
        return g.op("TreeEnsembleRegressor", features, name=name, **self.attributes)

    def predict(self, features: Floats) -> Floats:
        """[rows, targets], from XGBoost itself where the booster is at hand."""
        if self.booster:
            return margins(self.booster, features).reshape(len(features), -1)
        g = Graph()
        output = Tensor(self.add_to(g, "features", "margins"), "float32", ("N", self.attributes["n_targets"]))
        session = onnx_session(
            g.finish([Tensor("features", "float32", ("N", features.shape[1]))], [output]), "The base"
        )
        return np.asarray(session.run(None, {"features": features.astype(np.float32)})[0])
