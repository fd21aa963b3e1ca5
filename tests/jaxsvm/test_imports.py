"""Importing the library is cheap and changes nothing, and its own imports keep to their layers."""

import ast
import importlib.util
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


# As in docs/architecture.md. A part may import from its own line, and from those above it.
LAYERS = [
    ("backend",),
    ("sparse", "status", "validation", "labels", "extras"),
    ("kernels",),
    ("model",),
    ("solver",),
    ("fit",),
    ("selection",),
    ("explain", "testing", "plots", "files", "sklearn", "cli", "__init__", "__main__"),
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def imported_parts(source, package):
    """The line and the part of each import from the library, wherever in the source it stands."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        for name in names:
            top, part, *_ = f"{name}.".split(".")
            if top == "jaxsvm":  # the package's own names reach every layer
                yield node.lineno, part if part in DEPTH else "__init__"


def test_each_layer_imports_only_from_those_above_it():
    root, parts, wrong = Path(jaxsvm.__file__).parent, set(), []
    for path in root.rglob("*.py"):
        place = path.relative_to(root)
        parts.add(own := place.parts[0].removesuffix(".py"))
        package = ".".join(["jaxsvm", *place.parent.parts])
        for line, part in imported_parts(path.read_text("utf-8"), package):
            if DEPTH[part] > DEPTH[own]:
                wrong.append(f"{place}:{line} imports {part}")
    assert parts == set(DEPTH)
    assert wrong == []


@pytest.mark.parametrize(
    ("source", "part"),
    [
        ("def f():\n    from jaxsvm.fit.training import prepare", "fit"),
        ("import jaxsvm.solver.plan", "solver"),
        ("from jaxsvm import sparse", "sparse"),
        ("from ..model import Model", "model"),
        ("from jaxsvm import fit_svc", "__init__"),
        ("import jaxsvm", "__init__"),
    ],
)
def test_every_form_of_import_is_seen(source, part):
    assert [found for _, found in imported_parts(source, "jaxsvm.kernels")] == [part]
