"""Which of a search's fits, splitter and scorers get which metadata, by `GridSearchCV`'s rules."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing, indexable
from sklearn.utils.metadata_routing import (
    MetadataRequest,
    MetadataRouter,
    MethodMapping,
    get_routing_for_object,
    process_routing,
)

Metadata = dict[str, Any]  # keyword arguments, whose types only their consumer knows
Scorer = Callable[..., Any]  # returns a number, or a dict of them


class Routed(NamedTuple):
    """The keyword arguments of the estimator's `fit`, the splitter's `split` and each scorer."""

    fit: Metadata
    split: Metadata
    score: dict[str, Metadata]


def search_router(
    search: BaseEstimator, estimator: MetadataRequest, cv: object, scorers: Mapping[str, object]
) -> MetadataRouter:
    """A search's consumers, and the methods that call them."""
    router = MetadataRouter(owner=search)
    router.add(estimator=estimator, method_mapping=MethodMapping().add(caller="fit", callee="fit"))
    router.add(splitter=cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
    both = MethodMapping().add(caller="fit", callee="score").add(caller="score", callee="score")
    return router.add(**{_key(name): one for name, one in scorers.items()}, method_mapping=both)


def route(
    search: BaseEstimator, method: str, scorers: Mapping[str, Scorer], **metadata: object
) -> Routed:
    """Share out the metadata given to the search's "fit" or "score". None counts as not given."""
    metadata = {name: value for name, value in metadata.items() if value is not None}
    if get_config()["enable_metadata_routing"]:
        routed = process_routing(search, method, **metadata)
        score = {name: routed[_key(name)]["score"] for name in scorers}
        if method == "score":
            return Routed({}, {}, score)
        return Routed(routed["estimator"]["fit"], routed["splitter"]["split"], score)

    split = {"groups": metadata.pop("groups", None)} if method == "fit" else {}
    if unknown := sorted(metadata.keys() - {"sample_weight"}):
        raise TypeError(
            f"{type(search).__name__}.{method} takes {unknown} only with "
            "sklearn.set_config(enable_metadata_routing=True)."
        )
    score = {name: metadata for name in scorers}
    for name, scorer in scorers.items():
        if metadata and not _takes_weights(scorer):
            score[name] = {}
            warnings.warn(
                f"The scoring {name}={scorer} does not support sample_weight, "
                "so it counts all rows alike.",
                stacklevel=3,
            )
    return Routed(metadata, split, score)


def take_rows(metadata: Metadata, rows: np.ndarray, n_rows: int) -> Metadata:
    """These rows of each value that has an entry for every row. Other values pass whole."""
    return {
        name: _safe_indexing(indexable(value)[0], rows) if _length(value) == n_rows else value
        for name, value in metadata.items()
    }


def _key(scorer_name: str) -> str:
    return f"scorer_{scorer_name}"  # a scorer may be named "estimator" or "splitter"


def _length(value: object) -> int | None:
    if hasattr(value, "shape"):
        return value.shape[0] if value.shape else None
    return len(value) if isinstance(value, list | tuple | range) else None


def _takes_weights(scorer: Scorer) -> bool:
    if not hasattr(scorer, "get_metadata_routing"):
        return "sample_weight" in inspect.signature(scorer).parameters
    routing = get_routing_for_object(scorer)
    # A router stands for several scorers, and gives the weights to those that take them.
    return isinstance(routing, MetadataRouter) or "sample_weight" in routing.score.requests
