"""Tables as users bring them: row numbers, text columns and gaps."""

import io
import shutil
import subprocess
from pathlib import Path

import matplotlib.image
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics

import jaxsvm

RANDOM = np.random.default_rng(0)
KIND = np.repeat(["wren", "jay", "owl"], 40)
BIRDS = pd.DataFrame(
    {
        "kind": KIND,
        "wood": np.where(KIND == "owl", "none", RANDOM.choice(["oak", "ash"], 120)),
        "wing": (RANDOM.normal(100, 5, 120) + 30 * (KIND == "jay")).round(1),
        "mass": RANDOM.normal(50, 9, 120).round(),
    }
)
GAPPY = BIRDS.assign(wing=BIRDS.wing.mask(BIRDS.index == 3), wood=BIRDS.wood.mask(BIRDS.index == 7))
FEATURES = "wood (3 categories), wing, mass"
TRAIN = "train birds.csv --label kind --scale -o model"


@pytest.mark.parametrize(
    "table",
    [
        lambda: BIRDS.to_csv(),
        lambda: BIRDS.sample(frac=1, random_state=0).to_csv(sep=";", decimal=","),
        lambda: BIRDS.set_axis(range(1, 240, 2)).to_csv(index_label="rownames"),
        lambda: BIRDS.drop([4, 9]).to_csv(index_label="n"),
        lambda: (
            "Birds of 2020\n\n"
            + BIRDS.replace("oak", "OAK").iloc[:9].to_csv()
            + BIRDS[9:].to_csv(header=False)
        ),
    ],
)
def test_row_numbers_are_left_out_and_text_is_encoded(table, cli):
    Path("birds.csv").write_text(table())
    result = cli(f"{TRAIN} --cv 3")
    assert result.report["features"] == FEATURES and "only numbers the rows" in result.err
    assert float(result.report["cross-validation"].split()[1]) > 0.95
    assert FEATURES in cli("info model").report["features"]
    assert float(cli("evaluate model birds.csv").report["accuracy"].split()[0]) > 0.95


def test_a_counter_stays_if_it_is_asked_for_or_alone(cli):
    pd.DataFrame({"day": range(50), "x": RANDOM.normal(size=50), "y": np.arange(50) / 3}).to_csv(
        "t.csv", index=False
    )
    assert cli("train t.csv --task svr --use day,x -o m").report["features"] == "day, x"
    assert cli("train t.csv --task svr --drop X -o m").report["features"] == "day"


def test_gaps_are_refused_dropped_or_filled(cli):
    GAPPY.to_csv("birds.csv", index=False, na_rep="NA")
    assert (
        "line 5, column 3 ('wing'): the value is missing ('NA'); give --missing"
        in cli(TRAIN, 1).err
    )
    assert "line 9, column 2 ('wood')" in cli(f"{TRAIN} --drop wing", 1).err
    for choice, rows in ("drop", 118), ("fill", 120):
        assert cli(f"{TRAIN} --missing {choice}").report["data"] == f"{rows} rows, 5 features"
        filled = cli("predict model birds.csv --scores").out
        GAPPY.fillna({"wing": GAPPY.wing.median(), "wood": GAPPY.wood.mode()[0]}).to_csv("full.csv")
        assert filled == cli("predict model full.csv --scores").out and filled.count("\n") == 121


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([f"seen by {k}" for k in range(120)], "free text"),
        ([f"${k},250.00" for k in range(120)], "units or thousands separators"),
        (["2020-01-31", "2021-02-28"] * 60, "dates"),
    ],
)
def test_free_text_and_dates_are_refused_with_their_option(column, message, cli):
    BIRDS.assign(extra=column).to_csv("birds.csv", index=False)
    error = cli(TRAIN, 1).err
    assert message in error and "--drop extra" in error
    assert cli(f"{TRAIN} --drop extra").report["features"] == FEATURES


def test_predict_names_an_unseen_category_and_carries_an_id(cli):
    BIRDS.to_csv("birds.csv", index=False)
    cli(TRAIN)
    Path("new.csv").write_text("Mass,tag,Wood,Wing\n50,=1+1,elm,131\n50,007,Oak,99\n")
    result = cli("predict model new.csv --id tag")
    assert result.out == "tag,prediction\n'=1+1,jay\n007,wren\n" and "'elm'" in result.err


def test_a_table_without_a_header_is_matched_by_position(cli):
    BIRDS.to_csv("birds.csv", index=False, header=False)
    cli("train birds.csv --label 1 --drop 4 --scale -o model")
    BIRDS.drop(columns="kind").to_csv("new.csv", index=False, header=False)
    for name in ("birds", "new"):
        assert cli(f"predict model {name}.csv").out.split() == list(KIND)


def test_evaluate_agrees_with_scikit_learn(cli):
    BIRDS.to_csv("birds.csv", index=False)
    cli(f"{TRAIN} --use wing,mass --multiclass ovr")
    found = pd.read_csv(io.StringIO(cli("predict model birds.csv --scores").out))
    result, classes = cli("evaluate model birds.csv"), sorted(set(KIND))
    rows = [line.split()[1:] for line in result.out.splitlines() if line.split(" ")[0] in classes]
    expected = metrics.precision_recall_fscore_support(KIND, found.prediction)
    assert_allclose(np.array(rows[:3], float).T, expected, atol=1e-4)
    assert (
        np.array(rows[3:], int).tolist()
        == metrics.confusion_matrix(KIND, found.prediction).tolist()
    )
    area = metrics.roc_auc_score(KIND[:, None] == classes, found.iloc[:, 1:])
    assert float(result.report["AUC"]) == pytest.approx(area, abs=1e-4)


@pytest.mark.parametrize("task", ["one-class", "svdd"])
def test_outliers_are_evaluated_by_a_truth_column(task, cli):
    BIRDS[:40][["wing", "mass"]].to_csv("wrens.csv", index=False)
    BIRDS[:50].to_csv("mixed.csv", index=False)
    cli(f"train wrens.csv --task {task} --nu 0.1 --scale -o model")
    assert "--label" in cli("evaluate model mixed.csv", 1).err
    result = cli("evaluate model mixed.csv --label kind")
    assert float(result.report["AUC"]) > 0.95 and "'jay'" in result.err
    assert float(cli("evaluate model mixed.csv --label kind --outlier wren").report["AUC"]) < 0.05


@pytest.mark.parametrize(
    "options",
    [
        "svr",
        "svr --scale --tune --metric mae",
        "nu-svr --scale -C 3",
        "quantile --quantile 0.6",
        "svr --loss squared-epsilon-insensitive --no-intercept",
    ],
)
def test_a_regression_does_not_depend_on_the_unit_of_its_target(options, cli):
    rows, found = RANDOM.normal(size=(150, 2)), []
    for unit in (1, 1e6):
        pd.DataFrame({"a": rows[:, 0], "b": rows[:, 1], "y": unit * np.sin(rows[:, 0])}).to_csv(
            "t.csv", index=False
        )
        cli(f"train t.csv --task {options} -o model")
        report = cli("evaluate model t.csv").report
        found.append(
            [float(report["R²"]), float(report["RMSE"]) / unit, float(report["MAE"]) / unit]
        )
    assert found[0][0] > 0.9
    assert_allclose(*found, atol=2e-3)


def test_a_search_goes_past_the_edge_of_its_grid(cli):
    x = RANDOM.uniform(size=300)
    pd.DataFrame({"x": x, "y": np.sin(60 * x) > 0}).to_csv("t.csv", index=False)
    report = cli("train t.csv --tune --metric auc -o model").report
    assert float(report["cross-validation"].split()[1]) > 0.9
    assert jaxsvm.load("model").kernel.gamma > 17 / x.var()


def test_plots_of_many_features(cli):
    BIRDS.to_csv("birds.csv", index=False)
    cli(f"{TRAIN} --loss squared-hinge")
    cli("train birds.csv --label wing --task svr -o wings")
    for line in ("model birds.csv --features mass,Wing", "model birds.csv", "wings birds.csv"):
        cli(f"plot {line} -o picture.png")
        assert matplotlib.image.imread("picture.png").std() > 0.03
    assert "--features" in cli("plot model -o picture.png", 1).err
    assert "no column is named 'beak'" in cli("plot model --features wing,beak -o p.png", 1).err


def test_a_format_that_needs_latex_says_so(cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "needs LaTeX" in cli("plot model -o picture.pgf", 1).err


def test_onnx_takes_the_encoded_features_and_fills_gaps(cli):
    GAPPY.to_csv("birds.csv", index=False)
    cli(f"{TRAIN} --missing fill")
    assert "wood=ash, wood=none, wood=oak, wing, mass" in cli("export model -o m.onnx").err
    rows = np.float32([[0, 1, 0, np.nan, 50], [1, 0, 0, 130, 50]])
    assert list(onnxruntime.InferenceSession("m.onnx").run(None, {"X": rows})[0]) == ["owl", "jay"]


def test_a_scaled_model_exports_to_libsvm_with_its_ranges(cli):
    rows = BIRDS[["wing", "mass"]].assign(y=1 * (KIND == "jay"))
    rows.to_csv("t.csv", index=False)
    cli("train t.csv --scale -o model")
    assert "svm-scale -r out.range" in cli("export model -o out").err
    least, most = np.loadtxt("out.range", skiprows=2)[:, 1:].T
    scaled = (rows.values[:, :2] - least) / (most - least)
    if shutil.which("svm-scale"):
        Path("data").write_text("".join(f"0 1:{a} 2:{b}\n" for a, b, _ in rows.values))
        printed = subprocess.check_output(["svm-scale", "-r", "out.range", "data"], text=True)
        assert_allclose(
            np.loadtxt(io.StringIO(printed.replace(":", " ")))[:, 2::2], scaled, atol=1e-4
        )
    expected = jaxsvm.decision_function(jaxsvm.load("model"), rows.values[:, :2])
    assert_allclose(
        jaxsvm.decision_function(jaxsvm.import_libsvm("out"), scaled), expected, atol=1e-9
    )


def test_a_file_of_format_version_2_still_predicts(cli):
    shutil.copy(
        Path(__file__).parents[1] / "files" / "saved" / "version_2" / "table.jaxsvm", "model"
    )
    Path("new.csv").write_text("wood,wing,mass\nnone,,50\noak,131,\n,99,50\n")
    assert cli("predict model new.csv").out.split() == ["owl", "jay", "wren"]
    assert "format version 2" in cli("info model").report["file"]


@pytest.mark.parametrize(("label", "task"), [("kind", "svc"), ("wing", "svr")])
@pytest.mark.parametrize("gap", ["", "NA"])
def test_rows_without_a_label_are_predicted_but_not_fitted_or_scored(label, task, gap, cli):
    BIRDS.assign(**{label: BIRDS[label].mask(BIRDS.index < 2)}).to_csv("birds.csv", na_rep=gap)
    train = f"train birds.csv --label {label} --task {task} -o model"
    if not gap:
        assert "--missing drop" in cli(train, 1).err
    assert cli(f"{train} --missing fill").report["data"].startswith("118 rows")
    assert len(cli("predict model birds.csv").out.split()) == 120
    assert cli("evaluate model birds.csv").report["rows"] == "118"


def test_na_can_be_a_class_in_a_table_with_gaps(cli):
    GAPPY.replace("jay", "NA").to_csv("birds.csv")
    assert "'NA' (40)" in cli(f"{TRAIN} --missing fill --label-type text").report["classes"]
    assert cli("evaluate model birds.csv").report["rows"] == "120"


def test_a_first_row_of_categories_is_no_header(cli):
    Path("t.csv").write_text("red,round,apple\nyellow,long,banana\n" * 9)
    Path("new.csv").write_text("yellow,long\nred,round\n")
    cli("train t.csv -o model")
    assert cli("predict model new.csv").out.split() == ["banana", "apple"]
    assert cli("train t.csv --task one-class -o model").report["data"].startswith("18 rows")


@pytest.mark.parametrize("name", ["bird_id", "BirdId", "Ring ID", "Unnamed: 0.1"])
def test_an_id_is_left_out_wherever_it_starts(name, cli):
    BIRDS.set_axis(range(5000, 5120)).to_csv("birds.csv", index_label=name)
    assert cli(TRAIN).report["features"] == FEATURES


def test_advice_names_the_option_that_works(cli):
    BIRDS[["wing", "mass", "wood", "kind"]].replace({"owl": "Jay"}).to_csv("t.csv")
    assert "--label" in cli("train t.csv --task svr -o model", 1).err
    notes = cli("train t.csv -o model").err
    assert "such as 'wood', give --label" in notes and "'Jay', 'jay'" in notes
    BIRDS.assign(**{"seen, by": [f"p{k}" for k in range(120)]}).to_csv("birds.csv", index=False)
    assert "--drop 5" in cli(TRAIN, 1).err


@pytest.mark.parametrize(
    "line",
    [
        "train t.csv --kernel precomputed --drop 1 -o model",
        "export model --float64 -o out",
        "export model --zero-based -o out.onnx",
        "plot model t.csv --kind scores --features a,b -o out.png",
    ],
)
def test_an_option_without_effect_is_refused(line, cli):
    assert " for " in cli(line, 2).err


def test_scaling_keeps_counts_positive_for_chi2(cli):
    BIRDS.to_csv("birds.csv")
    cli(f"{TRAIN} --kernel chi2 --use wing,mass")
    model = jaxsvm.load("model")
    assert model.shift is None and list(model.scale) == [BIRDS.wing.max(), BIRDS.mass.max()]


def test_outliers_in_libsvm_data_are_evaluated_by_its_labels(cli):
    inliers = "".join(f"1 1:{k / 20}\n" for k in range(1, 20))
    Path("inliers").write_text(inliers)
    Path("mixed").write_text(inliers + "-1 1:9\n-1 1:0.5 2:9\n")
    cli("train inliers --task one-class --gamma 1 -o model")
    assert cli("evaluate model mixed").report["AUC"] == "1.0000"
    assert "label first" in cli("evaluate model mixed --label 2", 1).err
    cli("plot model mixed -o scores.png")
