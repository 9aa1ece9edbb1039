"""MkDocs hooks that bring the README, and the files outside docs/ that pages link to, into the site."""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
README = ROOT / "README.md"
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+(?=[)#])")


def on_config(config):
    rows = re.findall(r"^\| \[(.+?)\]\(docs/([\w-]+\.md)\)", README.read_text(), re.MULTILINE)
    config.nav = [{"trainhooks": "index.md"}, *({title: page} for title, page in rows)]


def on_files(files, config):
    linked = set()

    def relinked(page):
        def replace(link):
            target = (page.parent / link[0]).resolve()
            if not target.exists():
                return link[0]  # MkDocs reports it.
            if target.is_relative_to(DOCS):
                return os.path.relpath(target, DOCS)
            if target != README:
                linked.add(target)
            return page_name(target)

        return LINK.sub(replace, page.read_text())

    for file in files.documentation_pages():
        file.content_string = relinked(Path(file.abs_src_path))
    files.append(File.generated(config, "index.md", content=relinked(README)))
    for target in sorted(linked):
        file = File.generated(config, page_name(target), content=listing(target), inclusion=InclusionLevel.NOT_IN_NAV)
        files.append(file)


def page_name(target):
    return "index.md" if target == README else "-".join(("source", *target.relative_to(ROOT).parts)) + ".md"


def listing(target):
    """A page that shows a file, or the text files in a folder."""
    paths = sorted(target.rglob("*")) if target.is_dir() else [target]
    texts = [path for path in paths if path.is_file() and path.suffix not in (".gz", ".pyc")]
    return "\n".join(
        f"# {path.relative_to(ROOT)}\n\n````{'python' if path.suffix == '.py' else 'text'}\n{path.read_text()}````\n"
        for path in texts
    )
