"""The examples in the docstrings and on the layers page must run."""

import doctest
import importlib
import pkgutil
import re

import keras
import pytest
from helpers import ROOT

import keras_capsules as kc


@pytest.mark.parametrize("package", [kc.layers, kc.models])
def test_docstring_examples(package):
    names = [
        f"{package.__name__}.{module.name}" for module in pkgutil.iter_modules(package.__path__)
    ]
    results = [
        doctest.testmod(importlib.import_module(n), extraglobs={"keras": keras}) for n in names
    ]
    assert sum(result.attempted for result in results) >= len(package.__all__)
    assert not any(result.failed for result in results)


@pytest.mark.filterwarnings("ignore:Layer 'gru.*does not support masking")
def test_the_layers_page():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/layers.md").read_text("utf-8"), re.S)
    found = {}
    exec("\n".join(blocks), found)
    assert [found[name].output_shape for name in ("images", "text", "matrix")] == [(None, 10)] * 3
