"""Tree ensembles. All examples descend all trees together, a level at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer._ops.host.scores import TRANSFORMS, labels_of, transformed
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.dtypes import Array
from glinfer.errors import ModelError

OPERATORS = Table("ai.onnx.ml")

_TESTS = {
    "BRANCH_LEQ": np.less_equal,
    "BRANCH_LT": np.less,
    "BRANCH_GTE": np.greater_equal,
    "BRANCH_GT": np.greater,
    "BRANCH_EQ": np.equal,
    "BRANCH_NEQ": np.not_equal,
}
#: The number of the test that follows those above: whether a value is in a set.
_MEMBER = len(_TESTS)
#: In the order of their numbers.
_AGGREGATES = {"AVERAGE": np.add, "SUM": np.add, "MIN": np.fmin, "MAX": np.fmax}


@dataclass(frozen=True)
class _Forest:
    """Arrays over all the nodes of all the trees."""

    roots: Array
    tests: Array  # a position in _TESTS, _MEMBER, or -1 for a leaf
    features: Array
    thresholds: Array
    missing_is_true: Array
    children: Array  # [nodes, 2]: where to go if the test fails, and if it holds
    votes: Array  # [nodes, targets], with NaN where there is no vote
    aggregate: str
    sets: Mapping[int, Array]  # for each node that tests membership

    def scores(self, x: Array) -> Array:
        """[examples, targets], with NaN where no tree voted."""
        combine = _AGGREGATES[self.aggregate]
        total = np.full((len(x), self.votes.shape[1]), np.nan)
        for leaves in self._leaves(x).T:
            votes = self.votes[leaves]
            total = np.where(np.isnan(total), votes, np.where(np.isnan(votes), total, combine(total, votes)))
        return total / len(self.roots) if self.aggregate == "AVERAGE" else total

    def _leaves(self, x: Array) -> Array:
        at = np.tile(self.roots, len(x))
        moving = np.arange(len(at))
        for _ in range(len(self.tests) + 1):
            moving = moving[self.tests[at[moving]] >= 0]
            if not len(moving):
                return at.reshape(len(x), len(self.roots))
            nodes = at[moving]
            values, tests = x[moving // len(self.roots), self.features[nodes]], self.tests[nodes]
            holds = self.missing_is_true[nodes] & np.isnan(values)
            for number, test in enumerate(_TESTS.values()):
                if (chosen := tests == number).any():
                    holds |= chosen & test(values, self.thresholds[nodes])
            for node in np.unique(nodes[tests == _MEMBER]):
                holds[nodes == node] |= np.isin(values[nodes == node], self.sets[node])
            at[moving] = self.children[nodes, holds.astype(np.intp)]
        raise ModelError("one of its trees has a cycle")


def _numbers(attributes: Mapping[str, Any], name: str) -> Array:
    return np.asarray(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), dtypes.FLOAT64)


def _forest(info: NodeInfo, attributes: Mapping[str, Any], vote: str, targets: int, aggregate: str) -> _Forest:
    """The node's trees, read once. `vote` begins the names of the attributes that describe the leaves."""
    if "forest" not in info.state:
        trees, modes = attributes["nodes_treeids"], attributes["nodes_modes"]
        places = {key: n for n, key in enumerate(zip(trees, attributes["nodes_nodeids"], strict=True))}
        branches = zip(trees, modes, attributes["nodes_falsenodeids"], attributes["nodes_truenodeids"], strict=True)
        children = [(-1, -1) if mode == "LEAF" else (places[t, no], places[t, yes]) for t, mode, no, yes in branches]
        voters = [places[key] for key in zip(attributes[f"{vote}_treeids"], attributes[f"{vote}_nodeids"], strict=True)]
        cells = np.array(voters, int), np.array(attributes[f"{vote}_ids"], int)
        votes = np.full((len(trees), targets), np.nan)
        votes[cells] = 0 if _AGGREGATES[aggregate] is np.add else np.nan
        _AGGREGATES[aggregate].at(votes, cells, _numbers(attributes, f"{vote}_weights"))
        info.state["forest"] = _Forest(
            roots=np.unique(trees, return_index=True)[1],
            tests=np.array([-1 if mode == "LEAF" else list(_TESTS).index(mode) for mode in modes]),
            features=np.array(attributes["nodes_featureids"]),
            thresholds=_numbers(attributes, "nodes_values"),
            missing_is_true=np.array(attributes.get("nodes_missing_value_tracks_true") or [0] * len(trees), bool),
            children=np.array(children),
            votes=votes,
            aggregate=aggregate,
            sets={},
        )
    forest: _Forest = info.state["forest"]
    return forest


@OPERATORS.op("TreeEnsembleRegressor", kind="host")
def tree_ensemble_regressor(
    x: Array,
    *,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    info: NodeInfo,
    **attributes: Any,
) -> Array:
    """it walks decision trees"""
    scores = _forest(info, attributes, "target", n_targets, aggregate_function).scores(np.atleast_2d(x))
    base = _numbers(attributes, "base_values")
    return transformed(np.nan_to_num(scores) + (base if base.size else 0), post_transform).astype(dtypes.FLOAT32)


@OPERATORS.op("TreeEnsembleClassifier", kind="host")
def tree_ensemble_classifier(
    x: Array,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    info: NodeInfo,
    **attributes: Any,
) -> tuple[Array, Array]:
    """it walks decision trees"""
    labels, base = labels_of(classlabels_int64s, classlabels_strings), _numbers(attributes, "base_values")
    forest = _forest(info, attributes, "class", len(labels), "SUM")
    scores = np.nan_to_num(forest.scores(np.atleast_2d(x)))
    if len(labels) == 2 and np.isnan(forest.votes).all(0).any():
        # Two classes share one score: the chance of the second, or else its margin.
        score = scores.sum(1) + (base[-1] if base.size else 0)
        is_chance = post_transform in ("NONE", "PROBIT") and not (forest.votes < 0).any()
        scores = np.stack([1 - score if is_chance else -score, score], 1)
    elif base.size:
        scores = scores + base
    scores = scores.astype(dtypes.FLOAT32)
    return labels[scores.argmax(1)], transformed(scores, post_transform).astype(dtypes.FLOAT32)


@OPERATORS.op("TreeEnsemble", since=5, kind="host")
def tree_ensemble(x: Array, *, post_transform: int = 0, info: NodeInfo, **attributes: Any) -> Array:
    """it walks decision trees"""
    if "forest" not in info.state:
        info.state["forest"] = _forest_with_leaves_apart(**attributes)
    scores = np.nan_to_num(info.state["forest"].scores(np.atleast_2d(x)), posinf=np.inf, neginf=-np.inf)
    return transformed(scores, dict(enumerate(TRANSFORMS))[post_transform]).astype(x.dtype)


def _forest_with_leaves_apart(
    *,
    tree_roots: Sequence[int],
    nodes_modes: Array,
    leaf_targetids: Sequence[int],
    leaf_weights: Array,
    n_targets: int = 0,
    aggregate_function: int = 1,
    membership_values: Array | None = None,
    **nodes: Any,
) -> _Forest:
    """TreeEnsemble numbers its leaves by themselves. Here they follow the other nodes."""
    count, leaves = len(nodes_modes), len(leaf_targetids)
    if (nodes_modes > _MEMBER).any():
        raise ModelError(f"{nodes_modes.max()} is not a mode of a node")
    children = [
        np.add(nodes[f"nodes_{side}nodeids"], count * np.array(nodes[f"nodes_{side}leafs"], bool))
        for side in ("false", "true")
    ]
    votes = np.full((count + leaves, n_targets or max(leaf_targetids) + 1), np.nan)
    votes[count + np.arange(leaves), leaf_targetids] = leaf_weights
    members = np.zeros(0) if membership_values is None else membership_values
    sets = np.split(members, np.flatnonzero(np.isnan(members)))  # NaN ends a set, and is equal to no value
    return _Forest(
        roots=np.array(tree_roots),
        tests=np.concatenate([nodes_modes.astype(int), np.full(leaves, -1)]),
        features=np.array(nodes["nodes_featureids"]),
        thresholds=_numbers(nodes, "nodes_splits"),
        missing_is_true=np.array(nodes.get("nodes_missing_value_tracks_true") or [0] * count, bool),
        children=np.stack(children, 1),
        votes=votes,
        aggregate=dict(enumerate(_AGGREGATES))[aggregate_function],
        sets=dict(zip(np.flatnonzero(nodes_modes == _MEMBER).tolist(), sets, strict=False)),
    )
