"""Every code block of the README and the docs runs, and so does every notebook."""

import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.filterwarnings("default", "error::jaxmle.FitWarning")
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in blocks(page):
        if re.search(r"jax\.(config\.update|distributed)", code):  # these change the whole process
            subprocess.run([sys.executable, "-c", code], check=True)
        else:
            exec(compile(code, str(page), "exec"), names)
        plt.close("all")


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebook(path):
    notebook = nbformat.read(path, as_version=4)
    assert any(cell.get("outputs") for cell in notebook.cells), "its outputs are not saved"
    nbclient.execute(notebook, cwd=path.parent, timeout=600)


def test_ci_calls_the_commands_of_the_readme():
    commands = re.findall(r"^python3 .*$", PAGES[0].read_text(encoding="utf-8"), re.M)
    assert len(commands) == 2
    assert set(commands) <= set((ROOT / ".ci/run").read_text().splitlines())
