"""The rules that keep the packages apart."""

import ast

import pytest
from helpers import ROOT

SOURCE = ROOT / "keras_capsules"
# Each may import only from those in later groups, and from the modules at the top level.
ORDER = [
    "cli",
    "tuning",
    "training",
    "export plotting data",
    "evaluation",
    "models",
    "layers",
    "routing",
    "ops",
]
RANKS = {name: rank for rank, group in enumerate(ORDER) for name in group.split()}
FILES = [file for file in SOURCE.rglob("*.py") if file != SOURCE / "__init__.py"]


def nodes(file, kind):
    return [node for node in ast.walk(ast.parse(file.read_text("utf-8"))) if isinstance(node, kind)]


def package(file):
    return file.relative_to(SOURCE).parts[0]


def imported(file):
    plain = [alias.name for node in nodes(file, ast.Import) for alias in node.names]
    return plain + [f"{n.module}.{a.name}" for n in nodes(file, ast.ImportFrom) for a in n.names]


def test_imports_point_one_way():
    for file in FILES:
        targets = {n.split(".")[1] for n in imported(file) if n.startswith("keras_capsules.")}
        own = RANKS.get(package(file), len(ORDER))
        assert not {t for t in targets - {package(file)} if RANKS.get(t, 99) <= own}, file


def test_the_plain_maths_needs_no_fast_form():
    assert not [n for file in SOURCE.glob("ops/*.py") for n in imported(file) if ".fast" in n]


@pytest.mark.parametrize("name", sorted({package(file) for file in FILES} - {"_compat.py"}))
def test_no_package_reads_a_private_name_of_another_or_finds_a_layer_by_name(name):
    files = [file for file in FILES if package(file) == name]
    attributes = [node for file in files for node in nodes(file, ast.Attribute)]
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {node.name for file in files for node in nodes(file, ast.FunctionDef)}
    own |= {node.id for file in files for node in nodes(file, ast.Name)}
    own |= {"_constructed_as", "_position"}  # set before the constructor; a hook of `_compat`
    private = {n.attr for n in attributes if n.attr[0] == "_" and not n.attr.endswith("__")}
    assert private <= own
    assert "get_layer" not in {node.attr for node in attributes}
    inner = ("keras.src", "tensorflow.python")
    assert not [n for file in files for n in imported(file) if n.startswith(inner)]
