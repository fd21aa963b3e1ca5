"""SVCCV and SVRCV: `GridSearchCV` over C and gamma, with the work shared between its fits."""

import copy
import dataclasses
import inspect
import numbers
import time
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
from scipy.stats import rankdata
from sklearn import config_context, get_config
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.exceptions import ConvergenceWarning, FitFailedWarning
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv
from sklearn.utils import Tags, _safe_indexing, indexable
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from jaxsvm.fit.calibration import calibrate
from jaxsvm.fit.fitting import Shortfall
from jaxsvm.fit.multiclass import split_task
from jaxsvm.fit.paths import Outcome, fit_paths
from jaxsvm.fit.training import Options, Training
from jaxsvm.kernels import Kernel
from jaxsvm.labels import plain_labels
from jaxsvm.model import Model
from jaxsvm.selection import DEFAULT_CS, along_C, report_failures
from jaxsvm.selection.cross_validation import CrossValidation
from jaxsvm.sklearn.base import DEFAULT_CACHE_SIZE, BaseSVM, RandomState
from jaxsvm.sklearn.classifiers import SVC
from jaxsvm.sklearn.kernel_parameter import KernelParameter, count_rows, kernel_of
from jaxsvm.sklearn.onnx import ConvertsToOnnx
from jaxsvm.sklearn.regressors import SVR
from jaxsvm.sklearn.routing import Metadata, Routed, Scorer, route, search_router, take_rows
from jaxsvm.validation import Checks, Matrix, Table, Vector

_GAMMA_FACTORS = (0.1, 0.3, 1.0, 3.0)  # of gamma="scale", near which the best usually lies


class CrossValidator(Protocol):
    """One of scikit-learn's splitters, which share no base class."""

    def get_n_splits(self, X: Table, y: Vector, groups: Vector, /) -> int: ...


Splitter: TypeAlias = int | CrossValidator | Iterable[tuple[Vector, Vector]] | None
Scoring: TypeAlias = str | Scorer | Collection[str] | Mapping[str, str | Scorer] | None
Refit: TypeAlias = bool | str | Callable[[dict], int]


class _Scored(NamedTuple):
    scores: dict[str, float]
    errors: dict[str, Exception]
    seconds: float


def _of_best(name: str) -> property:
    return property(lambda search: getattr(search._best(), name), doc=f"`best_estimator_.{name}`.")


class BaseGridSVM(ConvertsToOnnx, BaseEstimator):
    """A subclass stores its parameters. Those that `_estimator_class` has too pass to it."""

    Cs: Vector
    gammas: Vector | None
    kernel: KernelParameter
    cv: Splitter
    scoring: Scoring
    refit: Refit
    verbose: bool | int | None
    compile: bool | None = None  # for estimators that were pickled without it

    # Set by `fit`, as in `GridSearchCV`.
    cv_results_: dict[str, Any]
    best_estimator_: SVC | SVR
    best_params_: dict[str, Any]
    best_score_: float
    best_index_: int
    scorer_: Scorer | dict[str, Scorer]
    multimetric_: bool
    n_splits_: int
    refit_time_: float

    _estimator_class: ClassVar[type[SVC] | type[SVR]]
    _task: ClassVar[str]

    # The search's own requests stand for those of its estimator, which the caller cannot reach.
    # `groups` is the splitter's to request.
    __metadata_request__fit: ClassVar = {"sample_weight": True, "groups": UNUSED}
    __metadata_request__score: ClassVar = {"sample_weight": True}

    model_ = _of_best("model_")
    n_features_in_ = _of_best("n_features_in_")
    feature_names_in_ = _of_best("feature_names_in_")
    n_iter_ = _of_best("n_iter_")

    def fit(
        self,
        X: Table,
        y: Vector,
        sample_weight: Vector | None = None,
        groups: Vector | None = None,
        **metadata: object,
    ) -> Self:
        """Score the grid and fit its best point. After an error, the estimator stays as it was.

        Args:
            X: Dense or sparse rows, or the Gram matrix if the kernel is "precomputed".
            y: A label or target for each row.
            sample_weight: Goes to the fits and the scorers.
            groups: Goes to the splitter.
            **metadata: Needs metadata routing, with which these and the two above go wherever they
                are requested.

        Returns:
            The estimator.
        """
        template = self._estimator()
        scorers = _scorers(template, self.scoring)
        if not callable(self.scoring):
            self._check_refit(list(scorers))
        if isinstance(sample_weight, numbers.Real):  # a fit takes one number, but scorers do not
            sample_weight = np.full(count_rows(X), sample_weight)
        routed = route(self, "fit", scorers, sample_weight=sample_weight, groups=groups, **metadata)
        params, outcomes = self._search(template, scorers, X, y, routed)
        report_failures(outcomes, FitFailedWarning, ConvergenceWarning)
        _report_scorers(outcomes)
        results, names = _results(params, outcomes)
        self._check_refit(names)

        found: dict[str, Any] = {"cv_results_": results, "n_splits_": len(outcomes[0])}
        found["scorer_"] = scorers["score"] if list(scorers) == ["score"] else scorers
        found["multimetric_"] = names != ["score"]
        metric = self.refit if found["multimetric_"] else "score"
        if callable(self.refit):
            found["best_index_"] = self.refit(results)
        elif metric:
            found["best_index_"] = best = results[f"rank_test_{metric}"].argmin()
            found["best_score_"] = results[f"mean_test_{metric}"][best]
            if np.isnan(found["best_score_"]):
                raise ValueError("No point of the grid has a score on every fold.")
        if "best_index_" in found:
            found["best_params_"] = params[found["best_index_"]]
        if self.refit:
            began, best = time.perf_counter(), self._estimator().set_params(**found["best_params_"])
            found["best_estimator_"] = best.fit(X, y, **routed.fit)
            found["refit_time_"] = time.perf_counter() - began
        kept = {name: value for name, value in vars(self).items() if not name.endswith("_")}
        self.__dict__ = kept | found
        return self

    def predict(self, X: Table) -> np.ndarray:
        """The prediction of `best_estimator_`."""
        return self._best().predict(X)

    def score(
        self, X: Table, y: Vector, sample_weight: Vector | None = None, **metadata: object
    ) -> float:
        """The score of `best_estimator_`, by the measure that chose it."""
        best = self._best()
        name = str(self.refit) if self.multimetric_ else "score"
        scorers = self.scorer_ if isinstance(self.scorer_, dict) else {"score": self.scorer_}
        key = name if name in scorers else "score"  # one function may return several scores
        routed = route(self, "score", {key: scorers[key]}, sample_weight=sample_weight, **metadata)
        value = scorers[key](best, X, plain_labels(y), **routed.score[key])
        return value[name] if isinstance(value, dict) else value

    def get_metadata_routing(self) -> MetadataRouter:
        """What the fits, the splitter and the scorers request, for scikit-learn's routing."""
        requests = super().get_metadata_routing()
        if self.scoring is None:  # the estimator's own `score`
            return search_router(self, requests, self.cv, {"score": requests})
        return search_router(self, requests, self.cv, _scorers(self._estimator(), self.scoring))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags = self._estimator().__sklearn_tags__().input_tags
        return tags

    def _best(self) -> SVC | SVR:
        check_is_fitted(self, "cv_results_")
        if "best_estimator_" not in vars(self):
            raise AttributeError("With refit=False there is no model: fit one with best_params_.")
        return self.best_estimator_

    def _estimator(self) -> SVC | SVR:
        shared = inspect.signature(self._estimator_class).parameters.keys() & vars(self).keys()
        return self._estimator_class(**{name: getattr(self, name) for name in shared})

    def _check_refit(self, names: list[str]) -> None:
        if names != ["score"] and self.refit not in (*names, False) and not callable(self.refit):
            raise ValueError(
                f"With several scores, refit must be one of {names}, a function of cv_results_ or "
                f"False, but is {self.refit!r}."
            )

    def _kernel_grid(self, whole: Training) -> list[dict[str, Any]]:
        """The kernel's parameters at each point. By default gamma lies around "scale"."""
        is_object, gammas = isinstance(self.kernel, Kernel), self.gammas
        if gammas is None:
            if is_object or not hasattr(whole.kernel, "gamma"):
                return [{}]
            gammas = [float(whole.kernel.gamma) * factor for factor in _GAMMA_FACTORS]
        if isinstance(gammas, str) or not isinstance(gammas, Collection) or len(gammas) == 0:
            raise ValueError(f"gammas must be a list of one or more values, but is {gammas!r}.")
        return [{"kernel__gamma" if is_object else "gamma": gamma} for gamma in gammas]

    def _search(
        self, template: SVC | SVR, scorers: dict[str, Scorer], X: Table, y: Vector, routed: Routed
    ) -> tuple[list[dict[str, Any]], list[list[Outcome]]]:
        """The points of the grid in `GridSearchCV`'s order, and each one's outcome on each fold."""
        formulations = along_C(self._task, self.Cs, epsilon=getattr(self, "epsilon", 0.0))
        sample_weight = routed.fit.get("sample_weight")
        targets = plain_labels(y)
        kernel, rows, y, settings = template._prepare(X, y, sample_weight)
        class_weight = settings.get("class_weight")
        if class_weight and template.class_weight == "balanced":
            class_weight = "balanced"  # for each fold anew
        X, targets = indexable(X, targets)  # as the caller gave them
        splitter = check_cv(self.cv, y, classifier=is_classifier(self))
        folds = splitter.split(X, targets, **routed.split)
        data = CrossValidation(self._task, kernel, rows, y, sample_weight, class_weight, folds)
        whole, splits = data.whole, data.splits

        grid = self._kernel_grid(whole)
        templates = [copy.copy(template).set_params(**point) for point in grid]
        trainings = data.trainings(list(map(kernel_of, templates)))
        split, tol = split_task(self._task, whole), Checks().number(settings["tol"], "tol")
        options = Options(
            settings["memory_budget"],
            settings["max_iter"],
            progress=False,
            compile=settings["compile"],
        )
        config, only_scores = get_config(), _are_names(self.scoring) and "seed" not in settings

        def evaluate(
            i: int, j: int, model: Model, rows: Matrix, shortfalls: list[Shortfall]
        ) -> _Scored:
            if "seed" in settings:
                model, more = calibrate(
                    model, formulations[j], trainings[i], split, tol, options, settings["seed"]
                )
                shortfalls += more
            began, test = time.perf_counter(), data.test_rows(i)
            estimator = copy.copy(templates[i // len(splits)])
            estimator.C = self.Cs[j]
            estimator._adopt(model)
            if only_scores:
                estimator._expect(rows)
            held = rows if only_scores else _safe_indexing(X, test), _safe_indexing(targets, test)
            metadata = {name: take_rows(routed.score[name], test, len(y)) for name in scorers}
            with config_context(**config):  # it does not reach other threads by itself
                scores, errors = _try_each(scorers, estimator, *held, metadata)
            return _Scored(scores, errors, time.perf_counter() - began)

        progress = None if self.verbose is None else bool(self.verbose)
        shown = dataclasses.replace(options, progress=progress)
        paths = fit_paths(
            formulations, trainings, split, tol, shown, data.test_rows, evaluate, only_scores
        )
        points = list(np.ndindex(len(formulations), len(grid)))
        return [{"C": self.Cs[j], **grid[k]} for j, k in points], [
            [path[j] for path in paths[k * len(splits) : (k + 1) * len(splits)]] for j, k in points
        ]


class SVCCV(ClassifierMixin, BaseGridSVM):
    """`GridSearchCV(SVC(), {"C": Cs, "gamma": gammas})`, with the same attributes, but sooner.

    `cv`, `scoring` and `refit` are those of `GridSearchCV`. The other parameters are those of
    `SVC`, apart from these.

    Args:
        Cs: The values of C to try.
        gammas: The values of gamma to try. By default, four around "scale".
        verbose: Whether to show a progress bar. By default it shows in a terminal or a notebook.
        compile: True for XLA and False for NumPy. By default only large work is compiled.
    """

    best_estimator_: SVC

    _estimator_class, _task = SVC, "svc"
    classes_ = _of_best("classes_")
    score = BaseGridSVM.score

    def __init__(
        self,
        Cs: Vector = DEFAULT_CS,
        gammas: Vector | None = None,
        *,
        cv: Splitter = 5,
        scoring: Scoring = None,
        refit: Refit = True,
        kernel: KernelParameter = "rbf",
        degree: int = 3,
        coef0: float = 0.0,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float = DEFAULT_CACHE_SIZE,
        class_weight: dict | str | None = None,
        verbose: bool | int | None = None,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        random_state: RandomState = None,
        compile: bool | None = None,
    ) -> None:
        self.Cs = Cs
        self.gammas = gammas
        self.cv = cv
        self.scoring = scoring
        self.refit = refit
        self.kernel = kernel
        self.degree = degree
        self.coef0 = coef0
        self.probability = probability
        self.tol = tol
        self.cache_size = cache_size
        self.class_weight = class_weight
        self.verbose = verbose
        self.max_iter = max_iter
        self.decision_function_shape = decision_function_shape
        self.random_state = random_state
        self.compile = compile

    def decision_function(self, X: Table) -> np.ndarray:
        """The scores of `best_estimator_`."""
        return self._best().decision_function(X)

    @available_if(lambda search: search.probability)
    def predict_proba(self, X: Table) -> np.ndarray:
        """The probability of each of `classes_`."""
        return self._best().predict_proba(X)

    @available_if(lambda search: search.probability)
    def predict_log_proba(self, X: Table) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return self._best().predict_log_proba(X)


class SVRCV(RegressorMixin, BaseGridSVM):
    """`GridSearchCV(SVR(), {"C": Cs, "gamma": gammas})`, with the same attributes, but sooner.

    `cv`, `scoring` and `refit` are those of `GridSearchCV`. The other parameters are those of
    `SVR`, apart from these.

    Args:
        Cs: The values of C to try.
        gammas: The values of gamma to try. By default, four around "scale".
        verbose: Whether to show a progress bar. By default it shows in a terminal or a notebook.
        compile: True for XLA and False for NumPy. By default only large work is compiled.
    """

    best_estimator_: SVR

    _estimator_class, _task = SVR, "svr"
    score = BaseGridSVM.score

    def __init__(
        self,
        Cs: Vector = DEFAULT_CS,
        gammas: Vector | None = None,
        *,
        cv: Splitter = 5,
        scoring: Scoring = None,
        refit: Refit = True,
        kernel: KernelParameter = "rbf",
        degree: int = 3,
        coef0: float = 0.0,
        epsilon: float = 0.1,
        tol: float = 1e-3,
        cache_size: float = DEFAULT_CACHE_SIZE,
        verbose: bool | int | None = None,
        max_iter: int = -1,
        compile: bool | None = None,
    ) -> None:
        self.Cs = Cs
        self.gammas = gammas
        self.cv = cv
        self.scoring = scoring
        self.refit = refit
        self.kernel = kernel
        self.degree = degree
        self.coef0 = coef0
        self.epsilon = epsilon
        self.tol = tol
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.compile = compile


def _are_names(scoring: Scoring) -> bool:
    """Whether all scorers are scikit-learn's own, which ask only for predictions and scores."""
    parts = scoring.values() if isinstance(scoring, dict) else scoring
    if isinstance(parts, Collection) and not isinstance(parts, str):
        return all(map(_are_names, parts))
    return isinstance(scoring, str | None)


def _scorers(estimator: BaseSVM, scoring: Scoring) -> dict[str, Scorer]:
    if not isinstance(scoring, dict | list | tuple | set):
        return {"score": check_scoring(estimator, scoring)}
    check_scoring(estimator, scoring)
    named = scoring if isinstance(scoring, dict) else {name: name for name in scoring}
    return {name: check_scoring(estimator, scorer) for name, scorer in named.items()}


def _try_each(
    scorers: dict[str, Scorer],
    estimator: BaseSVM,
    X: Table,
    y: Vector,
    metadata: dict[str, Metadata],
) -> tuple[dict[str, float], dict[str, Exception]]:
    """The scores and the errors, by name."""
    scores: dict[str, float] = {}
    errors: dict[str, Exception] = {}
    for name, scorer in scorers.items():
        try:
            value = scorer(estimator, X, y, **metadata[name])
            scores.update(value if isinstance(value, dict) else {name: value})
        except Exception as error:
            # As text, because the frames would keep every fold and its model in memory.
            error.add_note("".join(traceback.format_tb(error.__traceback__)))
            errors[name] = error.with_traceback(None)
    return scores, errors


def _report_scorers(outcomes: list[list[Outcome]]) -> None:
    """Warn of each scorer that failed at times. One that always failed raises its error."""
    scored = [fit.value for point in outcomes for fit in point if fit.value is not None]
    for name in dict.fromkeys(name for fit in scored for name in fit.errors):
        errors = [fit.errors[name] for fit in scored if name in fit.errors]
        if len(errors) == len(scored):
            raise errors[0]
        message = f"Scoring failed for {len(errors)} of {len(scored)} fits, which score NaN."
        warnings.warn(f"{message} {errors[0]!r}", stacklevel=3)


def _results(params: list[dict], outcomes: list[list[Outcome]]) -> tuple[dict[str, Any], list[str]]:
    """`cv_results_`, and the names of its scores."""
    values = [[fit.value or _Scored({}, {}, 0.0) for fit in point] for point in outcomes]
    fullest_first = sorted((fit.scores for point in values for fit in point), key=len, reverse=True)
    names = list(dict.fromkeys(name for scores in fullest_first for name in scores))
    results: dict[str, Any] = {}

    def summarise(name: str, table: Table) -> None:
        results[f"mean_{name}"], results[f"std_{name}"] = np.mean(table, 1), np.std(table, 1)

    summarise("fit_time", [[fit.seconds for fit in point] for point in outcomes])
    summarise("score_time", [[fit.seconds for fit in point] for point in values])
    for name in params[0]:
        column = [point[name] for point in params]
        numeric = all(np.isscalar(value) and not isinstance(value, str) for value in column)
        array = np.array(column) if numeric else np.fromiter(column, object)
        results[f"param_{name}"] = np.ma.MaskedArray(array, mask=False)
    results["params"] = params
    for name in names:
        table = np.array([[fit.scores.get(name) for fit in point] for point in values], float)
        results |= {f"split{fold}_test_{name}": column for fold, column in enumerate(table.T)}
        summarise(f"test_{name}", table)
        means = np.nan_to_num(results[f"mean_test_{name}"], nan=-np.inf)
        results[f"rank_test_{name}"] = rankdata(-means, method="min").astype(np.int32)
    return results, names
