"""Writes `docs/api.md` from the docstrings and signatures of the public API.

python -m scripts.write_api

Signatures and types are copied from the source, so the page is the same under any Python or JAX.
"""

import ast
import dataclasses
import enum
import functools
import inspect
import pathlib
import pkgutil
import re
import sys
import textwrap
import typing
from collections.abc import Iterator
from typing import Any

import plateau_jax as pj
from plateau_jax.api import runs
from plateau_jax.levers import arguments
from plateau_jax.loop.branch import Branch
from plateau_jax.paper import reproduce

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "api.md"
_INTRODUCTION = """# Python API

<!-- scripts/write_api.py writes this page from the docstrings. -->

After `import plateau_jax as pj`, these are the public names, and the types that they take or give.
[Usage](usage.md#python) shows them together."""

_HEADING = re.compile(r"^(Args|Attributes|Returns|Raises|Examples?|References?):\n", re.MULTILINE)
# The other methods and properties of these classes are the engine's.
_ONLY_THESE_METHODS = {
    pj.Experiment: (
        *(
            "from_loss",
            "override",
            "describe",
            "init",
            "shapes",
            "hidden_matrices",
            "tapped_layers",
        ),
        *("row_length", "transform", "stated_rate"),
    ),
    pj.Task: ("from_sampler", "from_rows", "from_npz"),
    pj.Model: ("from_functions", "from_linen", "from_nnx"),
    pj.Transformer: (),
    pj.Metric: (),
    pj.Start: ("params",),
}


def contents() -> dict[str, dict[str, Any]]:
    """Returns the functions and classes of each section, by the names that head them."""
    named = {f"pj.{name}": getattr(pj, name) for name in pj.__all__ if name != "levers"}
    lever = named.pop("pj.Lever")
    results = [
        *(c for m in (runs.base, runs.tests, runs.baselines) for c in _classes_in(m)),
        *_classes_in(reproduce),
    ]
    sections: dict[str, dict[str, Any]] = {
        "Functions": {name: item for name, item in named.items() if not inspect.isclass(item)},
        "Classes": {name: item for name, item in named.items() if inspect.isclass(item)},
        "Levers": {f"pj.levers.{name}": getattr(pj.levers, name) for name in pj.levers.__all__},
        "Writing a lever": {"pj.Lever": lever} | _by_name(_classes_in(arguments)),
        "Your own loop": _by_name([Branch]),
        "Results": _by_name(results),
    }
    listed = [item for section in sections.values() for item in section.values()]
    for title in ("Classes", "Writing a lever", "Results"):
        waiting = list(sections[title].values())
        if title == "Results":
            waiting += sections["Functions"].values()
        while waiting:
            for kind in _types_held_by(waiting.pop(0)):
                if kind not in listed:
                    listed.append(kind)
                    waiting.append(kind)
                    sections[title][kind.__name__] = kind
    return sections


def _by_name(classes: list[type]) -> dict[str, Any]:
    return {kind.__name__: kind for kind in classes}


def _classes_in(module: Any) -> list[type]:
    names = [node.name for node in _tree(module.__name__).body if isinstance(node, ast.ClassDef)]
    return [getattr(module, name) for name in names if not name.startswith("_")]


def _source(module: str) -> str:
    return pathlib.Path(inspect.getfile(sys.modules[module])).read_text(encoding="utf-8")


@functools.cache
def _tree(module: str) -> ast.Module:
    return ast.parse(_source(module))


def definition(item: Any) -> Any:
    """Returns the syntax tree of a function or class."""
    nodes = {getattr(node, "name", None): node for node in _tree(item.__module__).body}
    return nodes[item.__name__]


def _is_ours(item: Any) -> bool:
    return inspect.isclass(item) and item.__module__.startswith("plateau_jax.")


def _lineage(kind: type) -> list[type]:
    """Returns the class after those of our own that it inherits from."""
    return [base for base in reversed(kind.__mro__) if _is_ours(base)]


def methods(kind: type) -> list[ast.FunctionDef]:
    """Returns the public methods and properties that the class itself defines.

    Of a class that is only held by another, those are its properties, and the methods whose
    docstrings have `Args` or `Returns`.
    """
    if _is_built_in_lever(kind):
        return []
    nodes = [node for node in definition(kind).body if isinstance(node, ast.FunctionDef)]
    nodes = [node for node in nodes if not node.name.startswith("_") and node.name != "validate"]
    if kind in _ONLY_THESE_METHODS:
        return [node for node in nodes if node.name in _ONLY_THESE_METHODS[kind]]
    if kind in (
        pj.Lever,
        pj.TwoFactors,
        *(c for m in (runs.base, runs.tests, runs.baselines) for c in _classes_in(m)),
        *_classes_in(arguments),
    ):
        return nodes
    return [node for node in nodes if is_property(node) or {"Args", "Returns"} & set(parse(node))]


def _is_built_in_lever(kind: type) -> bool:
    return issubclass(kind, pj.Lever) and kind is not pj.Lever


def is_property(node: ast.FunctionDef) -> bool:
    return any(ast.unparse(decorator).endswith("property") for decorator in node.decorator_list)


def _fields(kind: Any) -> dict[str, tuple[type, ast.AnnAssign]]:
    """Returns each public field's declaration, with the class that makes it."""
    if kind in (pj.Task, pj.Model):
        return {}
    fields = {}
    for base in _lineage(kind):
        for node in definition(base).body:
            if isinstance(node, ast.AnnAssign):
                fields[ast.unparse(node.target)] = (base, node)
    if _is_built_in_lever(kind):  # only its doses, and not what it works out for itself
        doses = [each for each in dataclasses.fields(kind) if each.metadata.get("typed", True)]
        return {dose.name: fields[dose.name] for dose in doses}
    return {name: field for name, field in fields.items() if not name.startswith("_")}


def _types_held_by(item: Any) -> Iterator[type]:
    """Yields our classes that a function returns, or that a class's fields and methods give."""
    if inspect.isclass(item):
        annotations = [(base, node.annotation) for base, node in _fields(item).values()]
        annotations += [(item, node.returns) for node in methods(item) if node.returns]
    else:
        annotations = [(item, definition(item).returns)]
    for owner, annotation in annotations:
        for name in re.findall(r"[\w.]+", ast.unparse(annotation)):
            yield from _classes_within(_look_up(name, owner.__module__))


def _look_up(dotted_name: str, module: str) -> Any:
    """Returns what a name means in a module, even if it is imported only for type checking."""
    name, *attributes = dotted_name.split(".")
    value = getattr(sys.modules[module], name, None)
    if value is None and name in _imports(module):
        value = pkgutil.resolve_name(_imports(module)[name])
    for attribute in attributes:
        value = getattr(value, attribute, None)
    return value


@functools.cache
def _imports(module: str) -> dict[str, str]:
    """Returns the full name of each of our own things that a module imports anywhere."""
    full_names = {}
    for node in ast.walk(_tree(module)):
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("plateau_jax"):
            for alias in node.names:
                full_names[alias.asname or alias.name] = f"{node.module}.{alias.name}"
    return full_names


def _classes_within(annotation: Any) -> Iterator[type]:
    if _is_ours(annotation) and not annotation.__name__.startswith("_"):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _classes_within(argument)


def parse(node: Any) -> dict[str, str]:
    """Splits a Google-style docstring into its sections. The opening text is under ""."""
    opening, *rest = _HEADING.split(ast.get_docstring(node) or "")
    sections = {"": opening.strip()}
    for heading, text in zip(rest[::2], rest[1::2], strict=True):
        sections[heading] = textwrap.dedent(text).strip()
    return sections


def entries(section: str) -> dict[str, str]:
    """Splits a section such as `Args` into the text for each name."""
    described = {}
    for entry in filter(None, re.split(r"\n(?=\S)", section)):
        names, _, text = entry.partition(":")
        for name in names.split(","):
            described[name.strip(" *")] = " ".join(text.split())
    return described


def _signature(name: str, node: ast.FunctionDef) -> str:
    taken = node.args
    positional = [*taken.posonlyargs, *taken.args]
    defaults = [None] * (len(positional) - len(taken.defaults)) + taken.defaults
    words = list(map(_parameter, positional, defaults))
    if taken.vararg or taken.kwonlyargs:
        words.append(f"*{_parameter(taken.vararg)}" if taken.vararg else "*")
    words += map(_parameter, taken.kwonlyargs, taken.kw_defaults)
    if taken.kwarg:
        words.append(f"**{_parameter(taken.kwarg)}")
    words = [word for word in words if word not in ("self", "cls")]
    returns = _type_text(node.returns)
    text = f"{name}({', '.join(words)}) -> {returns}"
    if len(text) > 100:
        lines = "".join(f"    {word},\n" for word in words)
        text = f"{name}(\n{lines}) -> {returns}"
    return f"```python\n{text}\n```"


def _parameter(parameter: ast.arg, default: ast.expr | None = None) -> str:
    text = ast.unparse(parameter)
    return text if default is None else f"{text} = {ast.unparse(default)}"


def _type_text(annotation: Any) -> str:
    is_quoted = isinstance(annotation, ast.Constant)
    return str(annotation.value) if is_quoted else ast.unparse(annotation)


def _table(header: list[str], rows: list[list[str]]) -> str:
    """Returns a Markdown table without its empty columns, or nothing if it has no rows."""
    if not rows:
        return ""
    kept = [index for index in range(len(header)) if any(row[index] for row in rows)]
    lines = []
    for row in (header, ["---"] * len(header), *rows):
        cells = [row[index].replace("|", r"\|") for index in kept]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _attribute_table(kind: type) -> str:
    """Returns a row for each field, enum member, documented attribute and property."""
    texts: dict[str, str] = {}
    for base in _lineage(kind):
        texts |= entries(parse(definition(base)).get("Attributes", ""))
    rows = {}
    if issubclass(kind, enum.Enum):
        for member in kind:
            rows[member.name] = ["", f"`{member.value!r}`", texts.get(member.name, "")]
    for name, (base, node) in _fields(kind).items():
        line = _source(base.__module__).splitlines()[node.lineno - 1]
        comment = line.partition("  # ")[2].partition("noqa")[0].strip()
        text = texts.get(name, comment)
        rows[name] = [f"`{_type_text(node.annotation)}`", _default(kind, name), text]
    for name, text in entries(parse(definition(kind)).get("Attributes", "")).items():
        rows.setdefault(name, ["", "", text])
    for method in filter(is_property, methods(kind)):
        text = " ".join(parse(method)[""].split())
        rows[method.name] = [f"`{_type_text(method.returns)}`", "", text]
    header = ["Attribute", "Type", "Value" if issubclass(kind, enum.Enum) else "Default", "Meaning"]
    return _table(header, [[f"`{name}`", *cells] for name, cells in rows.items()])


def _default(kind: type, name: str) -> str:
    """Returns a dataclass field's default, if it is a plain value."""
    if dataclasses.is_dataclass(kind):
        default = getattr(kind, name, dataclasses.MISSING)
        if default is None or type(default) in (bool, int, float, str, tuple):
            return f"`{default!r}`"
    return ""


def _docstring_blocks(node: Any, table: str = "") -> list[str]:
    sections = parse(node)
    blocks = [sections.pop(""), table]
    sections.pop("Attributes", None)
    for heading, text in sections.items():
        if heading == "Args":
            rows = [[f"`{name}`", meaning] for name, meaning in entries(text).items()]
            blocks.append(_table(["Argument", "Meaning"], rows))
        elif heading == "Raises":
            blocks += [f"**Raises** `{name}`: {when}" for name, when in entries(text).items()]
        elif heading.startswith("Example"):
            blocks.append(f"```pycon\n{text}\n```")
        else:
            blocks.append(f"**{heading}:** {' '.join(text.split())}")
    return blocks


def _class_blocks(name: str, kind: Any) -> list[str]:
    blocks = []
    if _is_built_in_lever(kind):
        blocks.append(f"As an arm: `{kind.name}`.")
    elif kind.__module__.startswith(runs.__name__) and _is_ours(kind.__base__):
        blocks.append(f"It also has all that `{_lineage(kind)[-2].__name__}` has.")
    opening, *rest = _docstring_blocks(definition(kind), _attribute_table(kind))
    blocks = [opening, *blocks, *rest]
    for node in methods(kind):
        if not is_property(node):
            title = f"{name.removeprefix('pj.')}.{node.name}"
            blocks += [f"#### `{title}`", _signature(node.name, node), *_docstring_blocks(node)]
    return blocks


def page() -> str:
    """Returns the page as it should be."""
    sections = contents()
    index = []
    blocks = []
    for title, items in sections.items():
        links = [f"[`{name}`](#{name.replace('.', '').lower()})" for name in items]
        index.append([title, ", ".join(links)])
        blocks.append(f"## {title}")
        for name, item in items.items():
            blocks.append(f"### `{name}`")
            if inspect.isclass(item):
                blocks += _class_blocks(name, item)
            else:
                blocks += [_signature(name, definition(item)), *_docstring_blocks(definition(item))]
    blocks = [_INTRODUCTION, _table(["Section", "Has"], index), *blocks]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
