"""What only a process of its own can show: imports, the compilation cache and pipes."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import jaxsvm
from jaxsvm.cli import cache
from jaxsvm.kernels import Linear, Matern32
from jaxsvm.labels import Labels
from tests.problems import clouds


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The cache folder of a user whose home is empty."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("JAX")}
    own = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    path = {"PYTHONPATH": str(Path(jaxsvm.__file__).parents[1])}
    monkeypatch.setattr(os, "environ", kept | own | path)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache" / "jaxsvm"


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
    assert not folder.exists()


def test_the_second_run_compiles_nothing(folder):
    save_model_and_data(Matern32(1.0))  # one row of an RBF model would compile nothing anyway
    uncached = start("predict m data.csv --no-cache")
    assert uncached.returncode == 0 and not folder.exists()
    first, second = (
        start("predict m data.csv", JAX_LOG_COMPILES="1", JAX_EXPLAIN_CACHE_MISSES="1")
        for _ in range(2)
    )
    assert "COMPILATION CACHE MISS" in first.stderr and "cache hit" not in first.stderr
    assert "cache hit" in second.stderr and "COMPILATION CACHE MISS" not in second.stderr
    assert uncached.stdout == first.stdout == second.stdout
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_damaged_entries_are_replaced(folder):
    save_model_and_data(Matern32(1.0))
    first = start("predict m data.csv")
    entries = sorted(folder.glob("*-cache"))
    for path in entries:
        path.write_bytes(path.read_bytes()[:100])
    healing = start("predict m data.csv", PYTHONWARNINGS="ignore")
    assert entries and (healing.stdout, healing.stderr) == (first.stdout, "")
    assert all(path.stat().st_size > 100 for path in entries)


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


def test_a_folder_that_others_can_write_to_is_not_used(folder, capsys):
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    cache.configure(enabled=True)
    assert "JAX_COMPILATION_CACHE_DIR" not in os.environ
    assert "other users can write" in capsys.readouterr().err


def test_the_oldest_programs_make_room(folder, monkeypatch):
    folder.mkdir(0o700, parents=True)
    for age, name in enumerate(["new-cache", "old-cache", "notes"]):
        (folder / name).write_bytes(b"x" * 10)
        os.utime(folder / name, (0, 100 - age))
    monkeypatch.setattr(cache, "MAX_BYTES", 15)
    cache.configure(enabled=True)
    assert sorted(path.name for path in folder.iterdir()) == ["new-cache", "notes"]
