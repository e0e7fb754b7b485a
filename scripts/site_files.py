"""MkDocs hooks that build the site from the whole repository, where its links also work."""

import pathlib
import re
from typing import Any

from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files

_CHECKOUT = pathlib.Path(__file__).parents[1].resolve()
_SOURCE_LINK = re.compile(r"(?<=\]\()([\w./]+\.py)(?=\))")


@event_priority(100)  # before the notebooks are converted
def on_files(files: Files, config: Any) -> Files:
    """Takes the pages and notebooks, and makes a page of each Python file that they link to."""
    chosen = [file for file in files if file.src_dir != config.docs_dir]  # the theme's
    sources = set()
    for pattern in ("*.md", "docs/*", "notebooks/*.ipynb"):
        for path in _CHECKOUT.glob(pattern):
            name = path.relative_to(_CHECKOUT).as_posix()
            chosen.append(File(name, str(_CHECKOUT), config.site_dir, config.use_directory_urls))
            if path.suffix == ".md":
                links = _SOURCE_LINK.findall(path.read_text())
                sources |= {(path.parent / link).resolve() for link in links}
    for path in sources:
        name = path.relative_to(_CHECKOUT).as_posix()
        page = f"# `{name}`\n\n````python\n{path.read_text()}````\n"
        chosen.append(File.generated(config, f"{name}.md", content=page))
    return Files(chosen)


def on_page_markdown(markdown: str, **_: Any) -> str:
    return _SOURCE_LINK.sub(r"\1.md", markdown)
