"""The rules that keep the packages apart. Each is also shown to catch a file that breaks it."""

import ast
import collections
import functools
import re
import sys

import pytest
from helpers import ROOT

# Each may import only from those in later groups, and from the modules at the top level.
TOOLBOX = ["_keras_capsules_cli", "cli", "tuning", "training", "plotting data", "evaluation"]
LIBRARY = ["export", "models", "layers", "routing", "kernels", "ops"]
ORDER = TOOLBOX + LIBRARY
RANKS = {name: rank for rank, group in enumerate(ORDER) for name in group.split()}
SOURCES = {
    file.relative_to(ROOT).as_posix().removeprefix("keras_capsules/"): file.read_text("utf-8")
    for folder in ("keras_capsules", "_keras_capsules_cli")
    for file in sorted((ROOT / folder).rglob("*.py"))
}
LIBRARIES = ("keras", "tensorflow", "tf", "tensorflow_datasets", "tfds", "keras_tuner")


def package(name):
    return name.split("/")[0]


@functools.cache
def all_nodes(text):
    return list(ast.walk(ast.parse(text)))


def nodes(text, kind):
    return [node for node in all_nodes(text) if isinstance(node, kind)]


def imported(text):
    """Each imported name, as the parts of its whole path."""
    plain = [alias.name for node in nodes(text, ast.Import) for alias in node.names]
    named = [f"{n.module}.{a.name}" for n in nodes(text, ast.ImportFrom) for a in n.names]
    return [name.split(".") for name in plain + named]


def from_other_packages(name, text):
    ours = (path[1:] for path in imported(text) if path[0] == "keras_capsules" and path[1:])
    return [path for path in ours if path[0] in RANKS.keys() - {package(name)}]


def is_private(word):
    return word.startswith("_") and not word.endswith("__")


def imports_the_wrong_way(name, text):
    own = -1 if name == "__init__.py" else RANKS.get(package(name), len(ORDER))
    return [path for path in from_other_packages(name, text) if RANKS[path[0]] <= own]


def library_needs_more_than_keras(name, text):
    """Anything else may be imported only inside the function that needs it."""
    if RANKS.get(package(name), len(ORDER)) < len(TOOLBOX) or name == "kernels/_language.py":
        return []
    statements = [n for n in ast.parse(text).body if isinstance(n, ast.Import | ast.ImportFrom)]
    packages = {path[0] for path in imported("\n".join(map(ast.unparse, statements)))}
    return packages - {"keras", "numpy", "keras_capsules", *sys.stdlib_module_names}


def imports_past_an_init(name, text):
    """`ops.fast` is the one package within another that its neighbours may name."""
    doors = {(word,) for word in RANKS} | {("ops", "fast")}
    found = from_other_packages(name, text)
    return [p for p in found if p[1:] and (tuple(p[:-1]) not in doors or is_private(p[-1]))]


def imports_a_private_name_from_the_top_level(name, text):
    paths = (path for path in imported(text) if path[0] == "keras_capsules" and len(path) == 3)
    return [path for path in paths if path[1] not in RANKS and is_private(path[2])]


def plain_maths_needs_a_fast_form(name, text):
    return re.fullmatch(r"ops/\w+\.py", name) and [p for p in imported(text) if "fast" in p]


def reads_a_private_attribute_of_another(name, text):
    """One that no class or module of its own package defines. `_compat` offers two as hooks."""
    read = {n.attr for n in nodes(text, ast.Attribute) if is_private(n.attr)}
    hooks = {"_position", "_constructed_as"}  # the second is set before the constructor runs
    hooks |= {"_replace"}  # which is public in a named tuple
    return name != "_compat.py" and read - DEFINED[package(name)] - hooks


def imports_the_inside_of_a_library(name, text):
    inner = (["keras", "src"], ["tensorflow", "python"], ["tensorflow_datasets", "core"])
    return name != "_compat.py" and [path for path in imported(text) if path[:2] in inner]


def patches_a_library(name, text):
    targets = [n.value for n in nodes(text, ast.Attribute) if isinstance(n.ctx, ast.Store)]
    targets += [n.args[0] for n in nodes(text, ast.Call) if ast.unparse(n.func) == "setattr"]
    theirs = {path[-1] for path in imported(text) if path[0] in LIBRARIES} | set(LIBRARIES)
    return [x for x in map(ast.unparse, targets) if x.split(".")[0] in theirs or x[:5] == "type("]


def finds_a_layer_by_name(name, text):
    return [node for node in nodes(text, ast.Attribute) if node.attr == "get_layer"]


def names_an_earlier_release(name, text):
    words = r"[Rr]elease[ _]\d|\b0_[12]\b|([Uu]ntil|[Ss]ince|[Vv]ersion) 0\.\d|\bedition"
    return name != "_migrate.py" and re.findall(words, text)


def defined_in(text):
    stores = (n for n in nodes(text, (ast.Attribute, ast.Name)) if isinstance(n.ctx, ast.Store))
    assigned = {
        n.id if isinstance(n, ast.Name) else n.attr
        for n in stores
        if isinstance(n, ast.Name) or ast.unparse(n.value) == "self"
    }
    return assigned | {node.name for node in nodes(text, ast.FunctionDef)}


DEFINED = collections.defaultdict(set)
for name, text in SOURCES.items():
    DEFINED[package(name)] |= defined_in(text)

BREACHES = {
    imports_the_wrong_way: ("layers/_x.py", "from keras_capsules.models import CapsNet"),
    library_needs_more_than_keras: ("models/_x.py", "from scipy import special"),
    imports_past_an_init: ("cli/_x.py", "from keras_capsules.data._load import load"),
    imports_a_private_name_from_the_top_level: ("cli/_x.py", "from keras_capsules.task import _x"),
    plain_maths_needs_a_fast_form: ("ops/_x.py", "from keras_capsules.ops import fast"),
    reads_a_private_attribute_of_another: ("cli/_x.py", "data._fingerprint"),
    imports_the_inside_of_a_library: ("models/_x.py", "from keras.src import backend"),
    patches_a_library: ("models/_x.py", "import keras\nkeras.Model.fit = None"),
    finds_a_layer_by_name: ("models/_x.py", "model.get_layer('scores')"),
    names_an_earlier_release: ("data/_x.py", "# as release 0.1 read it"),
}


@pytest.mark.parametrize("breaks", BREACHES, ids=lambda rule: rule.__name__)
def test_no_file(breaks):
    assert breaks(*BREACHES[breaks])
    assert not {name: found for name, text in SOURCES.items() if (found := breaks(name, text))}
