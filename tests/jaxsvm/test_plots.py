import io

import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxsvm
from jaxsvm.kernels import RBF, Linear
from jaxsvm.plots import plot_model, plot_scores, plot_search
from jaxsvm.selection import GridScores
from tests.problems import clouds

X, y = clouds(features=2, distance=1.5)
THREE = np.array(["$\\broken{$", "_hidden", "plain"])[np.digitize(X[:, 0], [-1, 1])]


@pytest.fixture
def ax():
    return Figure().subplots()


def drawn(ax, gid):
    """The points of everything that was drawn under this name."""
    parts = [part for part in ax.collections if part.get_gid() == gid]
    if gid == "support vectors":
        return np.asarray(parts[0].get_offsets())
    return np.vstack([path.vertices for part in parts for path in part.get_paths()])


def test_a_vertical_line_with_its_margins_in_the_units_of_the_data(ax):
    rows, labels = np.array([[0.0, 0], [2, 0], [-3, 1], [5, 1]]), [0, 1, 0, 1]
    shift, scale = np.array([100.0, 7]), np.array([10.0, 2])
    model = jaxsvm.fit_svc(Linear(), rows, labels, C=np.inf).replace(shift=shift, scale=scale)
    assert plot_model(model, rows * scale + shift, labels, ax=ax) is ax
    np.testing.assert_allclose(drawn(ax, "boundary")[:, 0], 110)
    assert np.ptp(drawn(ax, "boundary")[:, 1]) == pytest.approx(np.ptp(ax.get_ylim()))
    assert set(drawn(ax, "margin")[:, 0].round(6)) == {100, 120}
    assert drawn(ax, "support vectors").tolist() == [[100, 7], [120, 7]]


def test_lines_lie_where_the_scores_say(ax):
    model = jaxsvm.fit_svc(RBF(), X, y)
    plot_model(model, X, y, ax=ax)
    for gid, level in (("boundary", 0), ("margin", 1)):
        scores = jaxsvm.decision_function(model, drawn(ax, gid))
        np.testing.assert_allclose(np.abs(scores), level, atol=1e-3)


def test_a_calibrated_boundary_is_where_the_prediction_changes(ax):
    model = jaxsvm.fit_svc(RBF(), X, y).replace(calibration=np.array([2.0, 1.0]))
    plot_model(model, X, y, ax=ax, fill="probability")
    np.testing.assert_allclose(jaxsvm.predict_proba(model, drawn(ax, "boundary")), 0.5, atol=1e-3)
    assert ax.figure.axes[1].get_ylabel() == "probability of 1.0"


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_several_classes_whose_labels_stay_text(ax, multiclass):
    model = jaxsvm.fit_svc(RBF(), X, THREE, multiclass=multiclass)
    plot_model(model.replace(feature_names=("$\\x{$", "b")), X, THREE, ax=ax, resolution=120)
    ax.figure.savefig(io.BytesIO())  # as mathematics, the labels would not parse
    assert [text.get_text() for text in ax.get_legend().get_texts()][:3] == sorted(set(THREE))
    line = drawn(ax, "boundary")
    around = [jaxsvm.predict(model, line + step) for step in np.vstack([np.eye(2), -np.eye(2)]) / 8]
    assert (np.array(around) != around[0]).any(0).mean() > 0.99


def test_one_class_and_regression(ax):
    region = jaxsvm.fit_one_class(RBF(), X, nu=0.2)
    plot_model(region, ax=ax)
    np.testing.assert_allclose(
        jaxsvm.decision_function(region, drawn(ax, "boundary")), 0, atol=5e-3
    )
    surface = jaxsvm.fit_svr(RBF(), X, X[:, 0])
    other = plot_model(surface, X, X[:, 0], ax=Figure().subplots())
    assert len(drawn(other, "support vectors")) == len(surface.dual_coef)


def test_no_row_is_left_out(ax):
    plot_model(jaxsvm.fit_svc(RBF(), X, y), X, np.where(y > 0, 1, 7), ax=ax, fill="class")
    assert [len(part.get_offsets()) for part in ax.collections[:3]] == [0, 30, 30]
    assert ax.get_legend().get_texts()[2].get_text() == "other label"


def test_what_cannot_be_drawn(ax):
    with pytest.raises(ValueError, match="needs 2 features, but the model has 3"):
        plot_model(jaxsvm.Model.from_dual(RBF(1.0), *clouds(), 0.0), ax=ax)
    model = jaxsvm.Model.from_dual(RBF(1.0), X, y, 0.0)
    with pytest.raises(ValueError, match="with probabilities"):
        plot_model(model, ax=ax, fill="probability")
    with pytest.raises(ValueError, match="NaN in row 0"):
        plot_model(model, [[np.nan, 0]], ax=ax)


def test_the_heat_map_frames_the_best_cell(ax):
    scores = np.array([[0.5, 0.6, np.nan], [0.7, 0.8, 0.9]])
    plot_search(GridScores((RBF(0.01), RBF(0.1)), (1, 10, 1000), scores[..., None]), ax=ax)
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["0.01", "0.1"]
    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["1", "10", "1000"]
    np.testing.assert_array_equal(ax.images[0].get_array().filled(np.nan), scores.T)
    assert ax.patches[0].get_center().tolist() == [1, 2]


def test_scores_leave_no_row_out(ax):
    X, y = np.arange(6.0)[:, None], np.array(list("aabbcc"))
    model = jaxsvm.fit_svc(Linear(), X, y)
    assert [bars.get_data().values.sum() for bars in plot_scores(model, X, y, ax=ax).patches] == [
        2
    ] * 3
    with pytest.raises(ValueError, match="no score for the label 'C'"):
        plot_scores(model, X, list("aabbcC"), ax=ax)
