"""A MkDocs hook that puts the notebooks in the site, with a page that shows a figure of each."""

import base64
from pathlib import Path

import nbformat
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
INTRODUCTION = "# Gallery\n\nWhole analyses. Each is a notebook in the folder `notebooks/`.\n"


def notebooks() -> dict[str, nbformat.NotebookNode]:
    """By path, in the order of the numbers that their names start with."""
    paths = sorted(ROOT.glob("notebooks/*.ipynb"), key=lambda path: int(path.name.split("_")[0]))
    return {f"notebooks/{path.name}": nbformat.read(path, as_version=4) for path in paths}


def title_of(notebook: nbformat.NotebookNode) -> str:
    return notebook.cells[0].source.splitlines()[0].removeprefix("# ")


def on_config(config: MkDocsConfig) -> None:
    pages = [{title_of(notebook): path} for path, notebook in notebooks().items()]
    config.nav.append({"Gallery": [{"Overview": "gallery.md"}, *pages]})


@event_priority(100)  # before mkdocs-jupyter, which renders the notebooks that it finds
def on_files(files: Files, config: MkDocsConfig) -> None:
    sections = [INTRODUCTION]
    for path, notebook in notebooks().items():
        files.append(File(path, str(ROOT), config.site_dir, config.use_directory_urls))
        sections.append(f"## [{title_of(notebook)}]({path})\n")
        outputs = (
            out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])
        )
        if figure := next((data["image/png"] for data in outputs if "image/png" in data), None):
            picture = path.replace(".ipynb", ".png")
            files.append(File.generated(config, picture, content=base64.b64decode(figure)))
            sections.append(f"[![The first figure of the notebook]({picture})]({path})\n")
    files.append(File.generated(config, "gallery.md", content="\n".join(sections)))
