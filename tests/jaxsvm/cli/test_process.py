"""What only a process of its own can show: imports, compiling and pipes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from sklearn.datasets import dump_svmlight_file

import jaxsvm
from jaxsvm.kernels import Linear
from jaxsvm.labels import Labels
from tests.problems import clouds


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty folder, which is both the working one and the user's home."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("JAX")}
    own = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    path = {"PYTHONPATH": str(Path(jaxsvm.__file__).parents[1])}
    monkeypatch.setattr(os, "environ", kept | own | path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def start(line, stdout=subprocess.PIPE, **variables):
    command = [sys.executable, "-m", "jaxsvm", *line.split()]
    environment = os.environ | variables
    return subprocess.run(
        command, env=environment, stdout=stdout, stderr=subprocess.PIPE, text=True
    )


def save_model_and_data(kernel):
    jaxsvm.save(jaxsvm.Model.from_dual(kernel, *clouds(), 0.0), "m")
    Path("data.csv").write_text("1,2,3\n")


def test_help_imports_neither_jax_nor_numpy(folder):
    done = start("train --help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "--hard-margin" in done.stdout
    assert "argparse" in imported and not {"jax", "numpy"} & imported


# JAX refuses the last setting once its backend has started, as it must to compile anything.
WATCHED = """
import sys
from jaxsvm.cli.main import main
assert main(sys.argv[1:]) == 0
print(*sys.modules, file=open("modules", "w"), flush=True)
sys.modules["jax"].config.update("jax_num_cpu_devices", 2)
"""


def test_a_small_libsvm_file_needs_no_scipy_and_compiles_nothing(folder):
    X, y = clouds()
    dump_svmlight_file(X, y, "data", zero_based=False)
    for line in ("train data -o m", "predict m data"):
        command = [sys.executable, "-c", WATCHED, *line.split()]
        done = subprocess.run(command, env=os.environ, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        imported = set(Path("modules").read_text().split())
        assert "jax" in imported and not {"scipy", "tqdm", "jaxsvm.selection"} & imported
    assert sorted(path.name for path in folder.iterdir()) == ["data", "m", "modules"]


SHOW_SETTING = """
import atexit, sys
from jaxsvm.cli.main import console
atexit.register(lambda: print(sys.modules["jax"].config.jax_enable_compilation_cache))
console()
"""


@pytest.mark.parametrize(("options", "enabled"), [([], "True"), (["--no-cache"], "False")])
def test_no_cache_turns_off_the_cache_of_jax(folder, options, enabled):
    save_model_and_data(Linear())
    command = [sys.executable, "-c", SHOW_SETTING, "predict", "m", "data.csv", *options]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": "programs"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.split()[-1] == enabled


def test_labels_are_printed_in_utf_8_whatever_the_locale(folder):
    model = jaxsvm.Model.from_dual(Linear(), *clouds(), 0.0).replace(labels=Labels.of(["à", "é"]))
    jaxsvm.save(model, "m")
    Path("data.csv").write_text("9,0,0\n")
    with open("out", "wb") as out:
        start("predict m data.csv", stdout=out, PYTHONIOENCODING="ascii")
    assert Path("out").read_text(encoding="utf-8").split() == ["é"]


def test_a_closed_pipe_ends_quietly(folder):
    save_model_and_data(Linear())
    reader, writer = os.pipe()
    os.close(reader)
    done = start("predict m data.csv", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")
