"""The public API is documented, and the docstrings' examples run."""

import doctest
import importlib
import inspect
import pathlib
import re

import pytest

import plateau_jax as pj

PACKAGE = pathlib.Path(pj.__file__).parent
WITH_EXAMPLES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>> " in path.read_text()
]


PAGE = (PACKAGE.parent / "docs" / "api.md").read_text()


@pytest.mark.parametrize("name", [name for name in pj.__all__ if name != "levers"])
def test_each_public_name_is_on_the_api_page_and_documents_its_arguments(name):
    assert f"::: plateau_jax.{name}\n" in PAGE
    item = getattr(pj, name)
    for argument in inspect.signature(item).parameters if inspect.isfunction(item) else ():
        assert re.search(rf"\n    \**{argument}: ", inspect.getdoc(item))


def marked(module):
    trains_a_preset = module.endswith(("api.train", "api.branch_test"))
    return pytest.param(module, marks=[pytest.mark.slow] if trains_a_preset else [])


@pytest.mark.parametrize("module", [marked(module) for module in WITH_EXAMPLES])
def test_the_examples_run_with_only_their_own_imports(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(
        importlib.import_module(module),
        globs={},
        verbose=False,
        optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE,
    )
    assert attempted and not failed
