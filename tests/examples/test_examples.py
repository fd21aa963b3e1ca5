"""The examples, at a reduced size."""

import runpy
from pathlib import Path

import matplotlib.image
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path):
    def run(name, **sizes):
        picture = tmp_path / "picture.png"
        result = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](picture, **sizes)
        assert matplotlib.image.imread(picture).std() > 0.05
        return result

    return run


def test_learned_scales_beat_the_grid(run):
    errors, gamma = run("learn_hyperparameters", splits=2, steps=8)
    assert errors[:, 1].mean() < errors[:, 0].mean()
    assert gamma[:64].mean() > 1.5 * gamma[64:].mean()


def test_training_through_the_fits_helps_on_unseen_images(run):
    pixels, untrained, trained = run("svm_layer", steps=100, trials=200)
    assert trained < 0.8 * min(pixels, untrained)


def test_the_nearest_points_are_across(run):
    before, after = run("explain")
    assert (before != after).all()


def test_a_deep_kernel_learns_five_way_episodes(run):
    untrained, trained = run("few_shot", steps=60, trials=4)
    assert trained < 0.5 * untrained


def test_a_learned_mixture_extrapolates(run):
    weights, errors = run("kernel_mixture")
    assert weights.argmin() == 2 and errors["mixture"] < 0.2 * errors["RBF"]


def test_an_attack_does_more_than_noise_of_its_size(run):
    accuracy, change = run("adversarial")
    assert change <= 0.15 + 1e-6 and accuracy["attacked"] < accuracy["random noise"] - 0.3


def test_a_prediction_band_covers_what_it_should(run):
    assert run("prediction_band") == pytest.approx(0.9, abs=0.04)
