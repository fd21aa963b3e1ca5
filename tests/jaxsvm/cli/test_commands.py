import csv
import gzip
import os
import re
from pathlib import Path

import numpy as np
import pytest
from libsvm import svmutil
from sklearn.datasets import dump_svmlight_file

import jaxsvm
from jaxsvm.cli import demo
from jaxsvm.kernels import RBF, Linear, Polynomial
from jaxsvm.selection import grid_search
from jaxsvm.solver.monitor import Monitor
from tests.problems import LARGE, clouds

X, y = clouds()
WORDS = np.where(y > 0, "=1+1", "café, noir")
PNG = b"\x89PNG"

pytestmark = pytest.mark.filterwarnings("default")


def write(name, *columns, header=None, delimiter=","):
    with open(name, "w", newline="", encoding="utf-8") as file:
        rows = zip(*(np.asarray(column).tolist() for column in columns), strict=True)
        csv.writer(file, delimiter=delimiter).writerows([*([header] if header else []), *rows])


def write_libsvm(name, X, y):
    pairs = (" ".join(f"{i}:{v}" for i, v in enumerate(row, 1) if v) for row in X.tolist())
    Path(name).write_text("".join(f"{a:g} {b}\n" for a, b in zip(y, pairs, strict=True)))


def numbers(text):
    return np.array(text.split(), float)


@pytest.fixture(autouse=True)
def files(cli):
    write("signs.txt", *X.T, y.astype(int), delimiter="\t")
    write("words.csv", *X.T, WORDS, header=["a", "b", "c", "kind"])


def test_the_classic_file_needs_no_options(cli):
    write("classic.txt", *X.T[:2], y.astype(int), delimiter="\t")
    report = cli("train classic.txt -o m").report
    model = jaxsvm.fit_svc(RBF(), X[:, :2], y)
    wanted = jaxsvm.predict(model, X[:, :2])
    assert report["label"] == "column 3" and report["classes"] == "-1 (30), 1 (30)"
    assert report["status"].startswith("converged")
    assert report["support vectors"] == str(len(model.dual_coef))
    assert report["training score"].endswith(f"({(wanted == y).sum()}/60)")

    done = cli("predict m classic.txt")
    assert done.out.split() == [f"{label:.0f}" for label in wanted]
    assert done.err == report["training score"] + "\n"
    cli("plot m classic.txt -o picture.png")
    assert Path("picture.png").read_bytes().startswith(PNG)


def test_columns_match_by_name_and_scaling_stays_in_the_model(cli):
    wide = X * [1, 1000, 1] + 5
    write("first.csv", WORDS, *wide.T, header=["kind", "a", "b", "c"])
    assert "consider --scale" in cli("train first.csv -o m --label kind").err
    done = cli("train first.csv -o m --label 1 --scale")
    assert not done.err and done.report["label"] == "column 1 ('kind')"

    write("new.csv", WORDS, *wide.T[::-1], header=["id", "c", "b", "a"])
    standard = (X - X.mean(0)) / X.std(0)
    wanted = jaxsvm.predict(jaxsvm.fit_svc(RBF(), standard, WORDS), standard)
    done = cli("predict m new.csv")
    assert done.out.splitlines() == wanted.tolist() and not done.err


def test_csv_output_has_scores_and_probabilities_and_no_formulas(cli):
    cli("train words.csv -o m --probability --seed 3")
    model = jaxsvm.fit_svc(RBF(), X, WORDS, probability=True, seed=3)
    header, *rows = csv.reader(cli("predict m words.csv --scores --probabilities").out.splitlines())
    assert header == ["prediction", "score", "probability =1+1", "probability café, noir"]
    assert {row[0] for row in rows} == {"'=1+1", "café, noir"}
    wanted = np.column_stack([jaxsvm.decision_function(model, X), jaxsvm.predict_proba(model, X)])
    np.testing.assert_allclose(np.array(rows)[:, 1:].astype(float), wanted, atol=1e-9)
    assert not cli("predict m words.csv -o out.csv").out
    assert "\n'=1+1\n" in Path("out.csv").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "fit"),
    [
        ("--task nu-svc --nu 0.6", lambda: jaxsvm.fit_nu_svc(RBF(), X, y, 0.6)),
        ("--task svr -C 3 --epsilon 0.3", lambda: jaxsvm.fit_svr(RBF(), X, y, 3, 0.3)),
        ("--task nu-svr -C 3 --nu 0.2", lambda: jaxsvm.fit_nu_svr(RBF(), X, y, 3, 0.2)),
        ("--task one-class --label -1", lambda: jaxsvm.fit_one_class(RBF(), X)),
        ("--hard-margin --gamma 2", lambda: jaxsvm.fit_svc(RBF(2.0), X, y, np.inf)),
        ("--class-weight=-1=4", lambda: jaxsvm.fit_svc(RBF(), X, y, class_weight={-1: 4})),
        (
            "--kernel poly --degree 2 --gamma 0.5 --coef0 3",
            lambda: jaxsvm.fit_svc(Polynomial(2, 0.5, 3.0), X, y),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_options_reach_the_fit(cli, options, fit):
    cli(f"train signs.txt -o m {options}")
    model, wanted = jaxsvm.load("m"), fit()
    assert model.task == wanted.task
    np.testing.assert_allclose(model.dual_coef, wanted.dual_coef, atol=1e-9)
    np.testing.assert_allclose(numbers(cli("predict m signs.txt").out), jaxsvm.predict(wanted, X))


def test_a_stray_label_is_pointed_out(cli):
    write("stray.csv", *X.T, [*np.where(y > 0, "rose", "lily")[:-1], "Rose"])
    done = cli("train stray.csv -o m --multiclass ovr")
    assert done.report["classes"] == "'Rose' (1), 'lily' (30), 'rose' (29)"
    assert "only one row has the label 'Rose'" in done.err
    header = cli("predict m stray.csv --scores").out.splitlines()[0]
    assert header == "prediction,score Rose,score lily,score rose"
    assert jaxsvm.load("m").multiclass == "ovr"


def test_versions_are_predicted_as_written(cli):
    Path("two.csv").write_text("x,version\n1,3.9\n2,3.10\n")
    Path("three.csv").write_text("x,version\n1,3.9\n2,3.10\n3,3.11\n")
    cli("train two.csv -o m")
    assert cli("predict m two.csv").out.split() == ["3.9", "3.10"]
    assert "--task svr for a quantity" in cli("train three.csv -o m", 1).err
    cli("train three.csv -o m --task svc")
    assert cli("predict m three.csv").out.split() == ["3.9", "3.10", "3.11"]


def test_a_delimiter_of_ones_own(cli):
    write("odd.txt", *X.T, y.astype(int), delimiter="~")
    wanted = cli("train signs.txt -o m --delimiter tab").report["training score"]
    assert cli("train odd.txt -o m --delimiter ~").report["training score"] == wanted
    assert cli("predict m odd.txt --delimiter ~").err == wanted + "\n"


def test_one_class_takes_every_column_as_a_feature(cli):
    write("bare.csv", *X.T)
    report = cli("train bare.csv -o m --task one-class --nu 0.2").report
    assert (report["data"], report["label"]) == ("60 rows, 3 features", "none")
    outside = (numbers(cli("predict m bare.csv").out) == -1).sum()
    assert 0 < outside <= 12 and report["training score"].endswith(f"({outside}/60)")


@pytest.mark.parametrize("offset", [0, 1e9])
def test_the_equation_is_in_the_units_of_the_file(cli, offset):
    rows = X * [1, 1000, 0.01] + [offset, 5, 0]
    write("units.csv", *rows.T, y, header=["a", "b", "c", "y"])
    equation = cli("train units.csv -o m --kernel linear --scale").report["hyperplane"]
    expression, meaning = equation.split(" = ")
    assert meaning == "0, positive for 1"
    values = eval(expression, dict(zip("abc", rows.T, strict=True)))
    np.testing.assert_allclose(values, jaxsvm.decision_function(jaxsvm.load("m"), rows), atol=1e-3)


def test_cross_validation_and_tuning(cli):
    grid = grid_search([RBF(0.001), RBF(0.3)], X, y, [0.01, 3], 3, seed=4)
    assert np.ptp(grid.mean) > 0
    line = "train signs.txt -o m --cv 3 --seed 4"
    score = cli(f"{line} -C 3 --gamma 0.001").report["cross-validation"]
    assert score.startswith(f"accuracy {grid.mean[0, 1]:.4f}")
    report = cli(f"{line} --Cs 3,0.01 --gammas 0.001,0.3 --heat-map map.png").report
    assert report["cross-validation"].startswith(f"accuracy {grid.best_score:.4f}")
    assert report["model"] == f"svc, RBF(gamma={grid.best_kernel.gamma}), C={grid.best_C:g}"
    assert jaxsvm.load("m").kernel == grid.best_kernel
    assert Path("map.png").read_bytes().startswith(PNG)
    assert "the best of 25 settings" in cli(f"{line} --tune").report["cross-validation"]


def test_libsvm_data_and_models(cli):
    write_libsvm("train", X, y)
    Path("train.gz").write_bytes(gzip.compress(Path("train").read_bytes()))
    cli("train train.gz -o m")
    cli("export m -o theirs")
    cli("import theirs -o back")
    for rows in (X * [0, 1, 0], np.column_stack([X, X])):
        write_libsvm("test", rows, y)
        wanted = svmutil.svm_predict([], rows.tolist(), svmutil.svm_load_model("theirs"), "-q")[2]
        for model in ("m", "back"):
            done = cli(f"predict {model} test --scores")
            np.testing.assert_allclose(scores(done), np.ravel(wanted), atol=1e-9)
    assert re.fullmatch(r"jaxsvm: note: test has 6 features .*\naccuracy .*\n", done.err)


def scores(done):
    return np.loadtxt(done.out.splitlines()[1:], delimiter=",")[:, 1]


def test_zero_based_data_whose_first_feature_was_empty(cli):
    rows, new = np.column_stack([0 * y, X]), np.column_stack([np.arange(60) == 7, X])
    dump_svmlight_file(rows, y, "train")
    dump_svmlight_file(new, y, "test")
    write("table.csv", *new.T)
    wanted = jaxsvm.decision_function(jaxsvm.fit_svc(RBF(0.3), rows, y, tol=1e-8), new)
    fitted = svmutil.svm_train(*svmutil.svm_read_problem("train"), "-q -g 0.3 -e 1e-8")
    svmutil.svm_save_model("theirs", fitted)
    for line in (
        "train train --gamma 0.3 --tol 1e-8",
        "import theirs",
        "import theirs --features 4",
    ):
        cli(f"{line} -o m")
        np.testing.assert_allclose(scores(cli("predict m test --scores")), wanted, atol=1e-5)
        assert "could be index 0 or index 1" in cli("predict m table.csv", 1).err
        cli(f"{line} -o m --zero-based")
        np.testing.assert_allclose(scores(cli("predict m table.csv --scores")), wanted, atol=1e-5)


@pytest.mark.parametrize("options", ["", "--kernel precomputed --cv 3"])
@pytest.mark.parametrize("kept", [np.arange(60), np.arange(59, 10, -1)], ids=["all", "some"])
def test_precomputed_data(cli, options, kept):
    def write_kernel(name, serials, K, labels):
        pairs = (" ".join(f"{i}:{v}" for i, v in enumerate(row, 1)) for row in K.tolist())
        lines = map("{:g} 0:{} {}\n".format, labels, serials, pairs)
        Path(name).write_text("".join(lines))

    new = clouds(seed=1)[0][:9]
    write_kernel("train", kept + 1, X[kept] @ X.T, y[kept])
    write_kernel("test", "0?7" * 3, new @ X.T, y[:9])
    write_kernel("numbered", range(1, 10), new @ X.T, y[:9])
    write_kernel("short", range(9), new @ X[:50].T, y[:9])
    wanted = jaxsvm.decision_function(jaxsvm.fit_svc(Linear(), X[kept], y[kept], tol=1e-8), new)

    assert "Precomputed" in cli(f"train train -o m --tol 1e-8 {options}").report["model"]
    cli("train train -o m --tol 1e-8 --resume m --max-iter 0")
    cli("export m -o theirs")
    cli("import theirs -o back --features 60")
    for model in ("m", "back"):
        done = cli(f"predict {model} test --scores")
        np.testing.assert_allclose(scores(done), wanted, atol=1e-5)
    problem = svmutil.svm_read_problem("numbered")
    found = svmutil.svm_predict(*problem, svmutil.svm_load_model("theirs"), "-q")[2]
    np.testing.assert_allclose(np.ravel(found), wanted, atol=1e-5)
    assert "60 training rows" in cli("predict m short", 1).err
    assert "row 1 must start with 0:N" in cli("train short -o m --kernel precomputed", 1).err
    assert "--scale is for features" in cli("train train -o m --scale", 1).err


def test_a_precomputed_table(cli):
    write("gram.csv", *X @ X.T, y)
    cli("train gram.csv -o m --kernel precomputed --tol 1e-8")
    wanted = jaxsvm.decision_function(jaxsvm.fit_svc(Linear(), X, y, tol=1e-8), X)
    np.testing.assert_allclose(scores(cli("predict m gram.csv --scores")), wanted, atol=1e-5)


@pytest.mark.parametrize("options", ["", "--scale", "--kernel linear", "--cv 3"])
def test_libsvm_data_gives_the_same_model_read_dense_or_sparse(cli, monkeypatch, options):
    write_libsvm("data", np.where(abs(X) > 0.5, X, 0) * [1, 10, 1000], y)

    def train_and_score():
        notes = cli(f"train data -o m {options}").err
        scores = np.loadtxt(cli("predict m data --scores").out.splitlines()[1:], delimiter=",")
        return (notes, Path("m").read_bytes()), scores

    dense, dense_scores = train_and_score()
    monkeypatch.setattr("jaxsvm.cli.train.DENSE_ENTRIES", 0)
    monkeypatch.setattr("jaxsvm.cli.inputs.DENSE_ENTRIES", 0)
    sparse, sparse_scores = train_and_score()
    assert dense == sparse
    np.testing.assert_allclose(dense_scores, sparse_scores, atol=1e-9)


def test_a_repeated_index_is_refused(cli):
    Path("data").write_text("1 1:2 2:1\n-1 2:0 2:3\n")
    assert "line 2, index 2: the index appears twice" in cli("train data -o m", 1).err


def test_scaling_keeps_sparse_data_sparse(cli):
    write_libsvm("train", X * [1, 0, 50], y)
    cli("train train -o m --scale")
    model = jaxsvm.load("m")
    assert model.shift is None and np.abs(model.support_vectors).max() <= 1
    np.testing.assert_allclose(model.scale, np.abs(X).max(0) * [1, 0, 50] + [0, 1, 0])


def test_a_model_that_was_fitted_in_python(cli):
    model = jaxsvm.fit_svc(RBF(), X, y > 0)
    jaxsvm.save(model, "m")
    write("truth.csv", *X.T, y > 0)
    assert f"({(jaxsvm.predict(model, X) == (y > 0)).sum()}/60)" in cli("predict m truth.csv").err
    assert "does not know, such as '-1'" in cli("predict m signs.txt").err


@pytest.mark.parametrize("stop", ["--max-iter 40", "--time-limit 1e-9", "Ctrl-C"])
def test_an_unfinished_fit_spares_the_old_model_and_resumes(cli, monkeypatch, stop):
    def interrupt(monitor):
        monitor.interrupted = True
        return jaxsvm.Status.INTERRUPTED

    rows, labels = clouds(LARGE)
    write("large.csv", *rows.T, labels)
    cli("train large.csv -o m")
    good, objective = Path("m").read_bytes(), jaxsvm.load("m").info.objective
    with monkeypatch.context() as patch:
        if stop == "Ctrl-C":
            patch.setattr(Monitor, "reason_to_stop", interrupt)
        done = cli(f"train large.csv -o m {stop.removeprefix('Ctrl-C')}", 130 if "C" in stop else 3)
    assert Path("m").read_bytes() == good
    assert done.report["status"].startswith("not converged")
    assert re.fullmatch(r"jaxsvm: error: .* --resume m\.unfinished\n", done.err)
    assert "did not converge" in cli("predict m.unfinished large.csv").err
    cli("train large.csv -o again --resume m.unfinished")
    assert jaxsvm.load("again").info.objective == pytest.approx(objective, rel=1e-4)


def test_resume_starts_from_the_model(cli):
    cli("train signs.txt -o m --tol 1e-6")
    cli("train signs.txt -o again --max-iter 0", 3)
    cli("train signs.txt -o again --max-iter 0 --resume m")


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("", 2, "COMMAND"),
        ("train signs.txt", 2, "-o"),
        ("train signs.txt -o new -C -1", 2, "not a positive number"),
        ("train signs.txt -o new --label 0", 2, "count from 1"),
        ("train signs.txt -o new --nu 0.1", 2, "svc has no nu"),
        ("train signs.txt -o new --kernel linear --gammas 1,2", 2, "linear has no gamma"),
        ("train signs.txt -o new --hard-margin -C 2", 2, "--hard-margin"),
        ("train signs.txt -o new --heat-map a.png", 2, "needs --tune"),
        ("train absent.csv -o new", 1, "absent.csv: No such file"),
        ("train absent.csv -o m", 1, "absent.csv: No such file"),
        ("train signs.txt -o absent/new", 1, "does not exist"),
        ("train signs.txt -o signs.txt", 1, "would be overwritten"),
        ("train signs.txt -o .", 1, "is a folder"),
        ("train signs.txt -o new --label 2", 1, "--task svr"),
        ("train words.csv -o new --task svr", 1, "line 2, column 4 ('kind')"),
        ("train words.csv -o new --no-header", 1, "line 1, column 1"),
        ("train signs.txt -o new --decimal ,", 1, "decimal mark"),
        ("train signs.txt -o new --class-weight 5=2", 1, "class_weight names [5]"),
        ("train signs.txt -o new --class-weight heavy", 1, "LABEL=WEIGHT"),
        ("train signs.txt -o new --kernel linear --hard-margin", 1, "finite C"),
        ("train signs.txt -o new --task svr --resume m", 1, "another task"),
        ("predict signs.txt m", 1, "not a jaxsvm model"),
        ("predict m m", 1, "not UTF-8"),
        ("predict m signs.txt --probabilities", 1, "--probability"),
        ("plot m -o new.png", 1, "choose two with --features"),
        ("plot m -o new.doc", 1, ".png"),
        ("export m -o new", 1, "cannot hold labels"),
        ("import m -o new", 1, "not a LIBSVM model"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(cli, line, status, cause):
    jaxsvm.save(jaxsvm.fit_svc(RBF(), X, WORDS), "m")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    err = cli(line, status).err
    assert err.startswith("jaxsvm: error: ") and err.count("\n") == 1 and cause in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("output", ["locked/old", "locked/new", "link"])
def test_a_folder_that_takes_no_files_is_found_before_the_fit(cli, monkeypatch, output):
    def open_unless_locked(path, *args, real=os.open, **options):
        if "locked" in Path(path).parts:  # the superuser would ignore a mode
            raise PermissionError(13, "Permission denied")
        return real(path, *args, **options)

    Path("locked").mkdir()
    Path("locked/old").write_text("writable, but not replaceable")
    Path("link").symlink_to("locked/old")
    monkeypatch.setattr(os, "open", open_unless_locked)
    done = cli(f"train signs.txt -o {output}", 1)
    assert "cannot write in the folder" in done.err and not done.out


def test_the_demo_agrees_with_cvxopt_and_draws(cli):
    Path("reference.py").write_text("raise SystemExit('a file of the user')")
    out = cli("demo -o pictures").out
    for value in ("1.652893", "907.708", "0.1045172", "0.9791271", "164/169"):
        assert re.search(rf" {value} +{value}\n", out)
    ours, theirs = re.search(r"derivative in C +(\S+) +(\S+)\n", out).groups()
    assert float(ours) == pytest.approx(float(theirs), rel=1e-5) and float(ours) > 1
    assert [path.read_bytes()[:4] for path in Path("pictures").iterdir()] == [PNG] * 4


def test_the_demo_fails_if_the_paths_disagree(cli, monkeypatch):
    iris = demo._problems()[:1]
    (answer,) = demo._solve_by_cvxopt(iris)
    answer["intercept"] += 1e-3
    monkeypatch.setattr(demo, "_problems", lambda: iris)
    monkeypatch.setattr(demo, "_solve_by_cvxopt", lambda _: [answer])
    assert "disagree on 1" in cli("demo", 1).err
