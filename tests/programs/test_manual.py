"""The README and docs/ against the tree."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CUDA_HEADERS = Path("/usr/local/cuda/include")


def test_quotes_are_in_their_examples():
    pattern = r"\]\(\.\./(\S+\.(?:py|cc|cu|c))\)[^`]*?:\n\n```(?:python|cpp|c)\n(.*?)```"
    quotes = [found for page in PAGES for found in re.findall(pattern, page.read_text(), re.S)]
    assert len(quotes) > 10
    for source, quote in quotes:
        lines = {line.strip() for line in (ROOT / source).read_text().splitlines()}
        assert {line.strip() for line in quote.splitlines()} <= lines | {"..."}, source


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
            assert anchor in anchors, path


def test_messages_name_only_variables_that_exist():
    listed = re.search(r"kVariables\{(.*?)\}", (ROOT / "core/settings.cc").read_text(), re.S)[1]
    settings = set(re.findall(r"TUTTI_\w+", listed))
    manual = "".join(page.read_text() for page in PAGES)
    assert {name for name in settings if name not in manual} == set()
    for folder in ("api", "collective", "core", "cuda", "transport"):
        for source in (ROOT / folder).rglob("*.cc"):
            texts = re.findall(r'"(?:[^"\\\n]|\\.)*"', source.read_text())
            # A build option comes with its -D.
            assert set(re.findall(r"\bTUTTI_[A-Z_]+", " ".join(texts))) <= settings, source


@pytest.mark.skipif(not CUDA_HEADERS.exists(), reason="there is no CUDA Toolkit")
def test_the_readmes_example_compiles():
    code = re.search(r"```cpp\n(.*?)```", PAGES[0].read_text(), re.S)[1]
    compiler = [
        "c++",
        "-std=c++20",
        "-fsyntax-only",
        f"-I{ROOT}/include",
        f"-I{CUDA_HEADERS}",
        "-xc++",
        "-",
    ]
    done = subprocess.run(compiler, input=code, text=True, capture_output=True, timeout=100)
    assert done.returncode == 0, done.stderr
