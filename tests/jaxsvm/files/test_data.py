import csv
import gzip
import io
import json
import subprocess
import sys
from dataclasses import asdict
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import jaxsvm
from jaxsvm.files.data import DataError, Layout, read_data

CLEAN = "a,b,kind\n1.5,2,cat\n-3,4.25,dog\n5,6,cat\n"
BARE = CLEAN.partition("\n")[2]
X = [[1.5, 2], [-3, 4.25], [5, 6]]
KINDS = ["cat", "dog", "cat"]


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="data", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_data(path, **options)

    return write_and_read


FORMS = {
    "commas": lambda text: text,
    "tabs": lambda text: text.replace(",", "\t"),
    "aligned spaces": lambda text: "  " + text.replace(",", "   ").replace("\n", " \n "),
    "padded": lambda text: text.replace(",", " , "),
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "quoted decimal commas": lambda text: text.replace("1.5", '"1,5"').replace("4.25", '"4,25"'),
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n,,\n"),
    "trailing delimiters": lambda text: text.replace("\n", ",\n"),
    "quotes": lambda text: text.replace("cat", '"cat"'),
    "comments with an empty one": lambda text: "# Pets\n#\n# of our own street\n" + text,
    "comment": lambda text: "# written in 2024, by hand\n" + text,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("text", "names"), [(CLEAN, ("a", "b")), (BARE, None)])
def test_ordinary_forms_give_the_clean_result(read, form, text, names):
    data = read(FORMS[form](text))
    assert (data.X.tolist(), data.y.tolist(), data.layout.feature_names) == (X, KINDS, names)


@pytest.mark.parametrize("title", ["Pets\n", "Pets of 2024,,\n\n", "sep=,\n"])
def test_a_title_above_a_header_is_passed_over(read, title):
    assert read(title + CLEAN).X.tolist() == X


def test_the_classic_tutorial_file(read):
    data = read("3.542485\t1.977398\t-1\n7.55151\t-1.58003\t1\n")
    assert data.X.tolist() == [[3.542485, 1.977398], [7.55151, -1.58003]]
    assert (data.y.tolist(), data.y.dtype) == ([-1, 1], np.int64)


def test_gzip(read):
    packed = gzip.compress(CLEAN.encode())
    assert read(packed, "data.csv.gz").X.tolist() == X
    with pytest.raises(DataError, match="not a complete gzip file"):
        read(packed[:-12], "data.csv.gz")


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["+1", "-1"], [1, -1]),
        (["1.0", "-1.000"], [1, -1]),
        (["0.1", "2"], [0.1, 2.0]),
        (["9007199254740993", "9007199254740992"], [9007199254740993, 9007199254740992]),
        (["007", "7"], None),
        (["NA", "None", "EU"], None),
        (["1_0", "10"], None),
        (["1", "+1", "1.0", "-0", "0"], [1, 1, 1, 0, 0]),
        (["a\N{NO-BREAK SPACE}b", "a b"], ["a b", "a b"]),
        (["class 1", "class 2"], None),
        (["thé", "=café"], None),
        (["1" * 20, "1" * 19 + "2"], None),
    ],
)
def test_labels_keep_their_kind_and_identity(read, cells, labels):
    y = read("a\tlabel\n" + "".join(f"1\t{cell}\n" for cell in cells)).y.tolist()
    assert repr(y) == repr(labels or cells)


@pytest.mark.parametrize("label", ["kind", 0, -3])
def test_choosing_the_label_column(read, label):
    data = read("kind,a,b\ncat,1,2\ndog,3,4\n", label=label)
    assert data.layout == Layout(2, ("a", "b"), "kind", 0, "text")
    assert read("cat,1,2\n", layout=data.layout).X.tolist() == [[1, 2]]


@pytest.mark.parametrize("header", ["a,b\n", ""])
def test_a_file_with_no_labels(read, header):
    data = read(header + "1,2\n3,4\n", labelled=False)
    assert (data.X.tolist(), data.y, data.layout.label_position) == ([[1, 2], [3, 4]], None, None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "\n1,,cat\n", r"line 6, column 2 \('b'\): the value is missing"),
        (CLEAN + "1,2\n", r"line 5, column 3 \('kind'\): the value is missing"),
        (CLEAN + "1,two,cat\n", "line 5, column 2.*'two' is not a number"),
        (CLEAN + "nan,2,cat\n", "line 5, column 1.*missing"),
        (CLEAN + "1e999,2,cat\n", "line 5, column 1.*not finite"),
        (CLEAN + "1,2,3,cat\n", "line 5 has 4 columns, but the header has 3"),
        (CLEAN + '1,2,"cat\n3,4,dog\n', "line 5.*quotation marks"),
        (CLEAN + '1,2,"cat\n3,4,dog"\n', "line 5.*quotation marks$"),
        ("NA,2,cow\n" + BARE, "line 1, column 1.*missing"),
        ("x,2,cow\n" + BARE, "line 1, column 1: 'x' is not a number"),
        ("x,y,cat\n" + BARE, "line 1, column 1: 'x' is not a number"),
        (",,cat\n" + BARE, "line 1, column 1.*missing"),
        ("400,410,y\n1,2,1\n3,4,0\n", "line 1.*header or data"),
        ("0,1,2\n0.5,2,1\n3,4,0\n", "line 1.*header or data"),
        ("0,1,2,3\n5,2,1,0\n3,4,0,3\n", "line 1.*header or data"),
        ("1,2,3,4,5\n5,2,1,0,5\n3,4,0,3,1\n", "line 1.*header or data"),
        ("0,1,kind\n0.5,2,cat\n3,4,dog\n", "line 1.*header or data"),
        ("0,1,2\n1,2,3\n4,5,6\n", "line 1.*header or data"),
        ("0,1,0\n0.5,2,1\n3,4,0\n", "line 1.*header or data"),
        ("1,2,3\n" + "5,2,1\n3,4,0\n" * 5, "line 1.*header or data"),
        ("2019,2020,2021\n900,4100,7\n3000,80,5200\n", "line 1.*header or data"),
        ("400,450,500\n90,610,7\n700,80,520\n", "line 1.*header or data"),
        ("2019,2020,2021\n1.5,2.5,1\n3.5,4.5,0\n", "line 1.*header or data"),
        ("400.5,401.5,kind\n0.1,0.2,cat\n0.3,0.4,dog\n", "line 1.*header or data"),
        ("1,10 mg\n2,20 mg\n", "split at ',' or at ' '.*delimiter option"),
        ("a,y\n1,3.1\n2,3.10\n", "line 3, column 2.*'3.1' and '3.10'.*label type"),
        ("a,y\n1,1E2\n2,10E1\n", "line 3, column 2.*'1E2' and '10E1'.*label type"),
        ("a,y\n2024_01,1\n", "line 2, column 1.*'2024_01' is not a number"),
        ("a;y\n1_0,5;1\n2,5;0\n", "line 2, column 1.*'1_0,5' is not a number"),
        ("a;y\n15;0\n1.200;1\n", "line 3, column 1.*thousands"),
        ("a,y\n1,0.5\n2,NA\n", "line 3, column 2.*missing.*label type"),
        ("a;y\n1,234;1\n", "line 2, column 1.*thousands"),
        ("a;y\n1,5;1\n1.234;0\n", "line 3, column 1.*decimal mark"),
        ("1 000\t2\t1\n2 000\t3\t0\n", "line 1, column 1: '1 000' is not a number"),
        (",a,y\n0,1,1\n", "column 1 has no name"),
        ("a,a,y\n0,1,1\n", "more than one column named 'a'"),
        ("1.5\t2.5\t\n3\t4\t\n", "last column.*is empty"),
        ("Pets\n" + BARE, "line 1 has only the text 'Pets'.*title"),
        ("kind,a\ncat,1\n", "'cat' is not a number; only the label, taken from column 2"),
        ("1\n2\n", "only one column"),
        ("a,b,y\n", "no rows"),
        ("\n", "no rows"),
        ("a,y\n1,thé\n".encode("cp1252"), "not UTF-8"),
        ("1 1:1\n\n-1 2:x\n", "line 3: '2:x' is not index:value"),
        ("1 1:1\n-1 2:1 3\n", "line 2: '3' is not index:value"),
        ("1 1:1\n-1 2:nan\n", "line 2, index 2.*not finite"),
        ("1 1:1\n-1 2:1 1:1 2:3\n", "line 2, index 2.*twice"),
        ("1 1:1\n-1 -2:1\n", "line 2, index -2"),
        ("3 qid:1 1:1\n2 qid:1 2:1\n", "line 1: qid is for ranking"),
        ("1 1:1\n1,2 2:1\n", "line 2.*multi-label"),
        ("0,2,5 1:1\n 2:1\n", "line 1.*multi-label"),
        ("1, 2 1:1 2:1\n", "line 1.*multi-label"),
        ("1 1:1\n2:1\n", "line 2, label.*missing"),
        ("1 1:1\n-1 4000000000:1\n", "line 2, index 4000000000: the limit is 100,000,000"),
    ],
)
def test_faults_are_named(read, content, message):
    with pytest.raises(DataError, match=f"data: .*{message}"):
        read(content)


def test_options_settle_what_is_ambiguous(read):
    assert read("400,410,y\n1,2,1\n", header=True).layout.feature_names == ("400", "410")
    assert read("0,1,2\n0.5,2,1\n", header=False).y.tolist() == [2, 1]
    assert read("a;y\n1,234;1\n", decimal=",").X.tolist() == [[1.234]]
    assert read("a,y\n1,1\n2,NA\n", label_type="text").y.tolist() == ["1", "NA"]
    with pytest.raises(DataError, match=r"line 3, column 2.*'2o' is not a number"):
        read("a,y\n1,1\n2,2o\n", label_type="number")
    with pytest.raises(DataError, match="'1_0' is not a number"):
        read("a,y\n1,1\n2,1_0\n", label_type="number")
    assert read("a,y\n1,3.1\n2,3.10\n", label_type="text").y.tolist() == ["3.1", "3.10"]
    assert read("a,y\n1,3.1\n2,3.10\n", label_type="number").y.tolist() == [3.1, 3.1]
    assert read("a;y\n1.200;1\n", decimal=".").X.tolist() == [[1.2]]
    assert read("1,10 mg\n", delimiter=",").y.tolist() == ["10 mg"]
    assert read("1,10 mg\n", delimiter=" ").X.tolist() == [[1.1]]
    assert read("1,5 2,5 cat\n").X.tolist() == [[1.5, 2.5]]
    assert read("1,5 2\n", decimal=",").X.tolist() == [[1.5]]
    assert read("1:2:cat\n", delimiter=":").X.tolist() == [[1, 2]]


@pytest.mark.parametrize("header", ["", "a\n"])
def test_one_column_with_decimal_commas(read, header):
    assert read(header + "0,5\n7\n-3,75\n", labelled=False, decimal=",").X.tolist() == [
        [0.5],
        [7],
        [-3.75],
    ]


@pytest.mark.parametrize(("delimiter", "decimal"), [*product(",;\t|", ".,"), (" ", ".")])
@pytest.mark.parametrize("header", [[], [["a", "b", "the kind"]]])
@pytest.mark.parametrize("label", ["class 7", "7 up", "a;b", "a|b", "Lee, Ann", "3 x 4 cm"])
def test_text_does_not_sway_the_delimiter(read, delimiter, header, label, decimal):
    text = io.StringIO()
    rows = [[f"1{decimal}5", 2, label], [f"3{decimal}25", 4, label]]
    csv.writer(text, delimiter=delimiter).writerows(header + rows)
    data = read(text.getvalue())
    assert (data.X.tolist(), data.y.tolist()) == ([[1.5, 2], [3.25, 4]], [label] * 2)


@pytest.mark.parametrize("delimiter", ", \t")
def test_the_header_of_numpy_savetxt(tmp_path, delimiter):
    path, header = tmp_path / "data", "Measured on a Monday\n" + delimiter.join("yab")
    np.savetxt(path, [[1, 2, 3], [0, 4, 5]], delimiter=delimiter, header=header)
    for label in ("y", 0):
        X, y, layout = read_data(path, label)
        assert (X.tolist(), y.tolist()) == ([[2, 3], [4, 5]], [1, 0])
        assert layout.feature_names == ("a", "b")
    assert read_data(path, header=True).y.tolist() == [3, 5]
    assert read_data(path, header=False).layout.feature_names is None


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("kind,b,id,a\ndog,2,first,1\n", ["dog"]),
        ("b,a\n2,1\n", None),
        ("a,b,kind\n1,2,\n", None),
        ("1,2,dog\n", ["dog"]),
        ("1,2,7\n", ["7"]),
        ("1 2\n", None),
        ("B,A,Kind\n2,1,dog\n", ["dog"]),
        ("A,b,a\n9,2,1\n", None),
        ("# b,a\n2,1\n", None),
        ("# b,a\n2 1\n", None),
        ("# b,a,kind\n2,1,\n", None),
        ("# b a\n# in metres\n2 1\n", None),
        ("# 5,6\n1,2\n", None),
        ("# new pets\n1 2\n", None),
        ("# a,b\nb,a\n2,1\n", None),
        ("owner,sex,town,b,a\nJo Ann May,f,St Ives,2,1\n", None),
        ("row id,sex,town,b,a\n7 x,f,Hull,2,1\n", None),
        ("day\tb\ta\n2024-01-05 12:30\t2\t1\n", None),
        ("a,b\n\n1,2\n\n,\n", None),
    ],
)
def test_a_layout_lines_columns_up(read, text, labels):
    layout = read(CLEAN).layout
    restored = Layout(**json.loads(json.dumps(asdict(layout))))
    data = read(text, layout=restored)
    assert (data.X.tolist(), data.layout) == ([[1, 2]], layout)
    assert labels == (None if data.y is None else data.y.tolist())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,c,kind\n1,2,cat\n", "needs 'b'"),
        ("# p,q\n1,2\n", "needs 'a', 'b'"),
        ("# a test\n1 2\n", "needs 'b'.*only a comment.*header option"),
        ("1,2,3,4\n", "4 columns, but the model has 2"),
        ("0,1\n0.5,7\n", "line 1.*header or data"),
        ("0,1\n25,7\n31,4\n", "line 1.*header or data"),
        ("0,1,kind\n0.5,7,cat\n", "line 1.*header or data"),
        ("a,b\n1,2\n\n,\n3,4\n", "line 4 is an empty row"),
        ("a\tb\n\t\n3\t4\n", "line 2 is an empty row"),
        ('"",""\n3,4\n', "line 1 is an empty row"),
    ],
)
def test_columns_that_cannot_be_lined_up(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text, layout=read(CLEAN).layout)


@pytest.mark.parametrize(
    "text",
    ["0,1,0\n1,1,1\n0,0,0\n", "0,1\n2,0\n3,1\n", "1,2,3\n2,1,0\n3,3,3\n"],
)
def test_a_first_row_of_small_whole_numbers_is_data(read, text):
    assert len(read(text).X) == text.count("\n")


def test_a_truth_table_to_predict(read):
    assert read("0,1\n1,0\n", layout=read(CLEAN).layout).X.tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("header", ["a,b,y", "a, b, y", "a\tb\ty"])
def test_a_savetxt_header_with_a_delimiter_of_its_own(read, header):
    layout = read(f"# {header}\n1 2 0\n3 5 1\n").layout
    assert read("# b,a\n2 1\n", layout=layout).X.tolist() == [[1, 2]]


def test_an_index_column_is_not_lined_up_as_a_feature(read):
    with pytest.raises(DataError, match="column 1 has no name"):
        read(",a,b\n0,1.5,2\n1,3,4\n", layout=read(BARE).layout)


@pytest.mark.parametrize("gap", ["NA", "?", "nan"])
def test_numeric_labels_that_are_all_unknown(read, gap):
    data = read(f"a,y\n1,{gap}\n2,{gap}\n", layout=read("a,y\n1,0\n").layout)
    assert (data.X.tolist(), data.y) == ([[1], [2]], None)


def test_classes_keep_a_trailing_zero(read):
    assert read("a,y\n1,3.9\n2,3.10\n").y.tolist() == [3.9, 3.1]
    assert read("a,y\n1,3.9\n2,3.10\n", classes=True).y.tolist() == ["3.9", "3.10"]
    assert read("a,y\n1,0.5\n2,1.0\n", classes=True).y.tolist() == [0.5, 1]
    assert read("a,y\n1,0.50\n2,1\n3,1.0\n", classes=True).y.tolist() == [0.5, 1, 1]


def test_a_rare_class_may_come_first_in_a_file_to_predict(read):
    assert len(read("1,2,dog\n" + "3,4,cat\n" * 5, layout=read(CLEAN).layout).X) == 6


def test_a_blank_line_is_an_empty_row_of_one_column(read):
    with pytest.raises(DataError, match="line 3 is an empty row"):
        read("a\n1\n\n2\n", layout=read("a,y\n1,1\n").layout)


def test_a_row_of_data_is_not_taken_for_names_that_are_numbers(read):
    layout = read("0,1,y\n0.5,2,cat\n", header=True).layout
    assert read("0,1\n3,4\n", layout=layout).X.tolist() == [[3, 4]]
    with pytest.raises(DataError, match="header or data"):
        read("1,0\n3,4\n", layout=layout)


@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm_agrees_with_scikit_learn(tmp_path, zero_based):
    rng, path = np.random.default_rng(0), str(tmp_path / "data")
    dense = rng.normal(size=(60, 5)) * (rng.random((60, 5)) < 0.3)
    dump_svmlight_file(dense, rng.normal(size=60), path, zero_based=zero_based, comment="note")
    expected_X, expected_y = load_svmlight_file(path, zero_based=zero_based)
    data = read_data(path)
    assert_array_equal(data.X.toarray(), expected_X.toarray())
    assert_array_equal(data.y, expected_y)


@pytest.mark.parametrize("base", [0, 1])
def test_a_libsvm_test_file_may_lack_the_first_and_last_features(read, base):
    training = read(f"+1 {base + 2}:3 {base}:1 # unsorted\n-1\n")
    assert training.X.toarray().tolist() == [[1, 0, 3], [0, 0, 0]]
    for label in ("-1 ", ""):
        assert read(f"{label}{base + 1}:5\n", layout=training.layout).X.toarray().tolist() == [
            [0, 5, 0]
        ]


def test_libsvm_features_outside_the_training_range(read):
    layout = read("1 1:1 2:1\n").layout
    assert read("1 2:5 3:1\n", layout=layout).X.toarray().tolist() == [[0, 5, 1]]
    with pytest.raises(DataError, match="numbered from 1"):
        read("1 0:1\n", layout=layout)
    assert read("1 0:7 2:5\n", layout=layout, zero_based="auto").X.toarray().tolist() == [[0, 5, 7]]
    with pytest.raises(DataError, match="numbered from 1, not 0"):
        read("1 1:1\n", layout=layout, zero_based=True)


def test_libsvm_rows_for_a_model_of_a_table(read):
    def rows(text, **options):
        return read(text, layout=read(CLEAN).layout, **options).X.toarray().tolist()

    assert rows("cat 0:5\n") == rows("cat 1:5\n", zero_based=False) == [[5, 0]]
    assert rows("cat 2:5\n") == rows("cat 1:5\n", zero_based=True) == [[0, 5]]
    with pytest.raises(DataError, match=r"could be 0 or 1.*zero-based"):
        rows("cat 1:5\n")
    with pytest.raises(DataError, match="line 2 is blank"):
        rows("1:5\n\n2:5\n")


def test_reading_imports_nothing_slow():
    code = "import sys, jaxsvm.files.data; print(*sys.modules)"
    root = Path(jaxsvm.__file__).parents[1]
    modules = set(
        subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).split()
    )
    assert "numpy" in modules
    assert not modules & {"jax", "scipy", "pandas", "sklearn"}
