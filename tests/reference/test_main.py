import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import reference

TWO_POINTS = {"X": [[0], [2]], "y": [-1, 1]}


def run(request, *python_options):
    return subprocess.run(
        [sys.executable, *python_options, "-m", "reference"],
        input=json.dumps(request),
        capture_output=True,
        text=True,
        cwd=Path(reference.__file__).parents[1],
    )


def test_a_list_of_problems_gives_a_list_of_answers():
    problems = [{"C": "inf"}, {"kernel": "rbf", "params": {"gamma": 0.25}, "C": 10}]
    hard, soft = json.loads(run([TWO_POINTS | problem for problem in problems]).stdout)
    assert_allclose([*hard["plane"]["weights"], hard["plane"]["intercept"]], [1, -1])
    assert_allclose(hard["scores"], [-1, 1])
    assert_allclose(soft["alpha"], 1 / (1 - np.exp(-1)))
    assert "plane" not in soft


def test_one_problem_is_solved_without_jax():
    result = run(TWO_POINTS, "-X", "importtime")
    assert json.loads(result.stdout)["support"] == [0, 1]
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "cvxopt" in imported
    assert not imported & {"jax", "jaxsvm"}


def test_a_mistake_is_one_line_and_a_failure():
    result = run(TWO_POINTS | {"kernel": "cosine"})
    assert result.returncode == 1
    assert result.stderr.startswith("reference: unknown kernel 'cosine'")
    assert result.stderr.count("\n") == 1
