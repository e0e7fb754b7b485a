"""The public API is documented, its page is current, and the docstrings' examples run."""

import ast
import doctest
import importlib
import inspect
import pathlib

import pytest

import plateau_jax as pj
from scripts import write_api

PACKAGE = pathlib.Path(pj.__file__).parent
WITH_EXAMPLES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>> " in path.read_text()
]


def public_functions():
    """Yields the name and the syntax tree of each public function, method and property."""
    for section in write_api.contents().values():
        for name, item in section.items():
            if inspect.isclass(item):
                yield from ((f"{name}.{node.name}", node) for node in write_api.methods(item))
            else:
                yield name, write_api.definition(item)


def faults(node):
    sections = write_api.parse(node)
    if not sections[""]:
        yield "has no docstring"
    if write_api.is_property(node):
        return
    taken = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    described = write_api.entries(sections.get("Args", "")).keys()
    for name in sorted(taken - described - {"self", "cls"}):
        yield f"does not document the argument {name}"
    for name in sorted(described - taken):
        yield f"documents {name}, which it does not take"
    if ast.unparse(node.returns) != "None" and "Returns" not in sections:
        yield "does not say what it returns"


def test_the_page_is_current():
    is_current = write_api.PAGE.read_text() == write_api.page()
    assert is_current, "docs/api.md is out of date. Run: python -m scripts.write_api"


def test_every_public_function_documents_its_arguments_and_what_it_returns():
    found = [f"{name} {fault}" for name, node in public_functions() for fault in faults(node)]
    assert not found, "\n".join(found)


def test_the_documented_methods_and_the_types_that_others_hold_are_on_the_page():
    names = {name for name, _ in public_functions()}
    assert names >= {"pj.Experiment.override", "Evidence.near", "BranchTest.params"}
    assert names >= {f"pj.Task.from_{source}" for source in ("sampler", "rows", "npz")}
    assert names >= {f"pj.Model.from_{source}" for source in ("functions", "linen", "nnx")}
    sections = write_api.contents()
    assert "Rows" in sections["Writing a lever"] and "Verdict" in sections["Results"]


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
