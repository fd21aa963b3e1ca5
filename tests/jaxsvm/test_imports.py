"""Importing the library is cheap, and changes nothing."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxsvm
import reference

PROGRAM = """
import sys
import jaxsvm
assert "jax" not in sys.modules

import jax
settings = dict(jax.config.values)
for name in jaxsvm.__all__:
    getattr(jaxsvm, name)
jaxsvm.kernels, jaxsvm.testing
assert not {"sklearn", "matplotlib", "pandas", "hypothesis", "cvxopt"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # refused once any array has been created
settings["jax_num_cpu_devices"] = 2
assert len(jax.devices("cpu")) == 2

jaxsvm.predict(jaxsvm.fit_svc(jaxsvm.kernels.RBF(), [[0], [1]], [0, 1]), [2])
assert jax.config.values == settings
"""


def test_import_loads_no_extra_and_a_fit_leaves_the_configuration_alone():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)


RESOLVE = """
import importlib, operator, sys
for name in sys.argv[1:]:
    # Start afresh, or one name could load the module that another needs.
    for loaded in [module for module in sys.modules if module.partition(".")[0] == "jaxsvm"]:
        del sys.modules[loaded]
    operator.attrgetter(name)(importlib.import_module("jaxsvm"))
assert not hasattr(importlib.import_module("jaxsvm").files, "absent")
"""


def test_every_dotted_name_in_the_docs_resolves_after_a_plain_import():
    root = Path(__file__).parents[2]
    text = "".join(
        page.read_text("utf-8") for page in [root / "README.md", *root.glob("docs/*.md")]
    )
    names = set(re.findall(r"(?<![\w./])jaxsvm\.(\w+(?:\.\w+)*)", text))
    assert "files.unseen.absorb_unseen" in names
    subprocess.run([sys.executable, "-c", RESOLVE, *sorted(names)], check=True)


@pytest.mark.parametrize(
    ("package", "forbidden"), [(jaxsvm, {"reference", "cvxopt"}), (reference, {"jaxsvm", "jax"})]
)
def test_the_library_and_the_reference_are_independent(package, forbidden):
    imported = set()
    for path in Path(package.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add((node.module or "").partition(".")[0])
    assert "numpy" in imported
    assert not imported & forbidden


def test_type_checkers_see_the_names_that_load_on_first_use():
    tree = ast.parse(Path(jaxsvm.__file__).read_text("utf-8"))
    (branch,) = (node for node in tree.body if isinstance(node, ast.If))
    seen = {alias.asname: node.module for node in branch.body for alias in node.names}
    assert sorted(seen) == dir(jaxsvm)
    for name in jaxsvm.__all__:
        assert getattr(jaxsvm, name).__module__ == seen[name]
