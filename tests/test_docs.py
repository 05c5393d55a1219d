"""The examples in the docstrings and in the manual must run."""

import doctest
import importlib
import inspect
import pkgutil
import re
import shutil

import keras
import numpy as np
import pytest
from helpers import ROOT, assert_close, compute, separable, tiny_model
from PIL import Image

import keras_capsules as kc
from keras_capsules import _config
from keras_capsules.models import _registry


def python_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SITE = sorted(ROOT.glob("docs/**/*.md"))
OUTSIDE_THE_SITE = sorted([*ROOT.glob("*.md"), *ROOT.glob("exported_models/*/README.md")])
MODULES = {m.name for m in pkgutil.iter_modules(kc.__path__) if m.name[0] != "_"} - {
    "cli",
    "kernels",
    "task",
}


@pytest.mark.parametrize("package", [kc.layers, kc.models, kc.routing])
def test_docstring_examples(package):
    names = [
        module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    results = [
        doctest.testmod(importlib.import_module(n), extraglobs={"keras": keras}) for n in names
    ]
    without = {"Votes", "model_names", "register_model"}  # the manual shows these
    assert sum(result.attempted for result in results) >= len(set(package.__all__) - without)
    assert not any(result.failed for result in results)


@pytest.mark.filterwarnings("ignore:Layer 'gru.*does not support masking")
def test_the_layers_page():
    found = {}
    exec(python_in(ROOT / "docs/layers.md"), found)
    assert [found[name].output_shape for name in ("images", "text", "matrix")] == [(None, 10)] * 3
    sample, model = kc.data.load(), found["images"]
    model.fit(sample.train.images[:480], sample.train.labels[:480], batch_size=16, verbose=0)
    right = compute(model, sample.test.images[:200]).argmax(axis=1) == sample.test.labels[:200]
    assert right.mean() > 0.3  # chance is 0.1

    items = np.array([[7, 3, 12, 0, 0, 0], [5, 9, 2, 6, 5, 1]])
    padded, bare = (compute(found["interests"], x)[0] for x in (items, items[:1, :3]))
    assert_close(padded, bare)
    assert np.ptp(bare, axis=0).max() > 0.1 * bare.max()  # the interests differ


@pytest.mark.parametrize(
    "page", [p for p in PAGES if python_in(p) and p.stem != "layers"], ids=lambda p: p.stem
)
@pytest.mark.eager
def test_the_other_pages(page, tmp_path, monkeypatch):
    """They may assume `images`, `labels`, a compiled `model` and a folder `my_photos`."""
    monkeypatch.chdir(tmp_path)
    if page.stem == "export":  # a shipped export stands in for that of the first run
        shipped = ROOT / "exported_models/fashion_mnist_stm/saved_model"
        shutil.copytree(shipped, "runs/sample-stm/saved_model")
    monkeypatch.setattr(_registry, "_models", dict(_registry._models))
    images, labels = separable(40 if page.stem == "evaluation" else 20, (32, 32, 3), 2)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (tmp_path / f"my_photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"my_photos/{label}/{index}.png")
    model = tiny_model("stm", (32, 32, 3), 2)
    model.compile()
    code = re.sub(r"epochs=\d+", "epochs=1", python_in(page))
    code = code.replace("data.load()", "data.load(limit=64)")
    exec(code, {"__name__": "page", "images": images, "labels": labels, "model": model})
    for written in re.findall(r'"((?:out|runs)/[\w.]+|saved_model|\w+\.(?:keras|png))"', code):
        assert (tmp_path / written).exists()


def test_the_api_page_lists_exactly_the_public_names():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    listed = {
        m: set(re.findall(r"`(\w+)`", names))
        for m, names in re.findall(r"^\| \[`(\w+)`\]\(reference/\1.md\) \|(.*?)\|", page, re.M)
    }
    assert listed == {
        m: set(importlib.import_module(f"keras_capsules.{m}").__all__) for m in MODULES
    }


def unexplained(function, text):
    """The function's arguments that have no entry in the text, alone or in a list of names."""
    entries = re.findall(r"^ {4}(\w+(?:,\s+\w+)*):\s+\S", text or "", re.M)
    return set(_config.named_parameters(function)) - set(re.findall(r"\w+", " ".join(entries)))


def test_an_argument_that_is_only_mentioned_is_unexplained():
    text = "It takes `c`.\n\nArgs:\n    a,\n        b: Like d: more.\n    e:\n"
    assert unexplained(lambda a, b, c, d, e: None, text) == {"c", "d", "e"}


@pytest.mark.parametrize("module", sorted(MODULES))
def test_docstrings_give_every_argument(module):
    """A method is explained where it is first defined, unless that is in Keras."""
    module, gaps = importlib.import_module(f"keras_capsules.{module}"), {}
    for name in module.__all__:
        thing = getattr(module, name)
        assert thing.__doc__, name
        if not inspect.isclass(thing):
            gaps[name] = unexplained(thing, inspect.getdoc(thing))
            continue
        ours = [cls for cls in thing.__mro__ if _config.is_from_this_package(cls)]
        if thing not in (kc.data.ImageData, kc.data.Split):  # only `load` constructs these
            constructors = [cls for cls in ours if "__init__" in vars(cls)]
            if issubclass(thing, keras.Model):  # a network does not pass keywords on to its base
                del constructors[1:]
            heirs = ours[: ours.index(constructors[0]) + 1] if constructors else []
            text = "\n".join(inspect.getdoc(cls) for cls in heirs)
            gaps[name] = {arg for cls in constructors for arg in unexplained(cls.__init__, text)}
        first = {key: cls for cls in thing.__mro__ for key in vars(cls) if key[0] != "_"}
        for key, cls in first.items():
            if cls in ours and inspect.isfunction(method := getattr(cls, key)):
                assert inspect.getdoc(getattr(thing, key)), (name, key)
                gaps[f"{name}.{key}"] = unexplained(method, inspect.getdoc(method))
    assert gaps
    assert {name: missing for name, missing in gaps.items() if missing} == {}


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)


def broken_links(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / file if file else page
        if not target.exists():
            broken.append(file)
        elif anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.M)
            if anchor not in [
                re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
            ]:
                broken.append(f"{file}#{anchor}")
    return broken


def test_links_lead_somewhere():
    """Zensical checks neither the pages outside the site nor a link to a notebook."""
    pages = [*OUTSIDE_THE_SITE, *SITE]
    assert {page: broken for page in pages if (broken := broken_links(page))} == {}


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# Why so?\n[a](#why-so) [b](page.md#how) [c](gone.ipynb)\n```\nf[0](x)\n```\n")
    assert broken_links(page) == ["page.md#how", "gone.ipynb"]


def test_the_navigation_lists_exactly_the_pages():
    """Zensical builds without complaint when an entry or its page is missing."""
    listed = re.findall(r"[\w/]+\.md$", (ROOT / "mkdocs.yml").read_text("utf-8"), re.M)
    assert sorted(ROOT / "docs" / name for name in listed) == SITE
