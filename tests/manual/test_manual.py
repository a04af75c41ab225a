"""Every code block of the README and the docs runs and prints what is shown. Notebooks run too."""

import re

import matplotlib.pyplot as plt
import nbclient
import nbformat
import pytest

from tests.manual.pages import PAGES, ROOT, blocks, run

REMAKE = "Run `python -m tests.manual.pages`, and read the difference."


@pytest.mark.filterwarnings("default", "error::jaxmle.FitWarning")
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block, printed in run(page):
        if block["output"] is not None:
            assert printed == block["output"], REMAKE
        if block["picture"]:
            assert plt.get_fignums(), f"the block before {block['picture']} draws nothing"


def test_each_picture_is_made_by_a_block_of_a_page():
    shown = {block["picture"] for page in PAGES for block in blocks(page)} - {None}
    assert shown == {f"pictures/{path.name}" for path in ROOT.glob("docs/pictures/*")}, REMAKE


def test_the_tutorial_shows_all_that_it_prints():
    for block in blocks(ROOT / "docs/tutorial.md"):
        assert bool(block["output"]) == ("print(" in block["code"])


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebook(path):
    notebook = nbformat.read(path, as_version=4)
    assert any(cell.get("outputs") for cell in notebook.cells), "its outputs are not saved"
    nbclient.execute(notebook, cwd=path.parent, timeout=600)


def test_ci_calls_the_commands_of_the_readme():
    commands = re.findall(r"^python3 .*$", PAGES[0].read_text(encoding="utf-8"), re.M)
    assert len(commands) == 2
    assert set(commands) <= set((ROOT / ".ci/run").read_text().splitlines())
