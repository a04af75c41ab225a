"""Run the code blocks of a page, and remake what the page shows of them.

A block fenced as `output` holds what the Python block before it prints. A picture in `pictures/`
right after a block, or after its output, is the figure that the block draws.

`python -m tests.manual.pages [PAGE ...]` rewrites both.
"""

import contextlib
import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
from PIL import Image

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    r"(\n```output\n(?P<output>.*?)^```\n)?"
    r"(\n!\[[^]]*\]\((?P<picture>pictures/[\w-]+\.png)\))?",
    re.M | re.S,
)
# These change the whole process, or start others that import the script.
OWN_PROCESS = re.compile(r"jax\.(config\.update|distributed)|pyhf\.set_backend|__main__")


def blocks(page):
    return list(BLOCK.finditer(page.read_text(encoding="utf-8")))


def run(page):
    """Each block and what it printed, while its figures are open. It may write files."""
    names = {}
    for block in blocks(page):
        if OWN_PROCESS.search(block["code"]):
            Path("script.py").write_text(block["code"], encoding="utf-8")
            printed = subprocess.check_output([sys.executable, "-X", "utf8", "script.py"]).decode()
        else:
            with contextlib.redirect_stdout(io.StringIO()) as stream:
                exec(compile(block["code"], str(page), "exec"), names)
            printed = stream.getvalue()
        yield block, "".join(f"{line.rstrip()}\n" for line in printed.splitlines())
        plt.close("all")


def remake(page):
    text, outputs = page.read_text(encoding="utf-8"), []
    for block, printed in run(page):
        if block["output"] is not None:
            outputs.append((block.span("output"), printed))
        if block["picture"]:
            plt.gcf().savefig(buffer := io.BytesIO(), dpi=85)
            small = Image.open(buffer).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE)
            small.save(page.parent / block["picture"], optimize=True)
    for (start, end), printed in reversed(outputs):
        text = text[:start] + printed + text[end:]
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    matplotlib.use("Agg")
    chosen = [Path(name).resolve() for name in sys.argv[1:]] or PAGES
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["MPLBACKEND"] = "Agg"
        for page in chosen:
            if any(block["output"] is not None or block["picture"] for block in blocks(page)):
                remake(page)
