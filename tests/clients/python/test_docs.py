"""Every example in the pages below prints what its page says it does."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from wire import HOST

DOCS = Path(__file__).parents[3] / "docs"
PAGES = {name: (DOCS / f"{name}.md").read_text(encoding="utf-8") for name in ("patterns", "consumers", "jetstream")}
PAGE_URL = "nats://127.0.0.1:4222"
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n\n```text\n(.*?)^```$", re.MULTILINE | re.DOTALL)
CONFIG = re.compile(r"^```conf\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def sections_with(fence):
    """The page and the text of each section that has such a block, named by its heading."""
    return [
        pytest.param(name, section, id=f"{name}: {section.splitlines()[0]}")
        for name, page in PAGES.items()
        for section in re.split(r"\n###? ", page)
        if fence in section
    ]


@pytest.mark.parametrize("page", PAGES)
def test_no_example_goes_unchecked(page):
    assert len(EXAMPLE.findall(PAGES[page])) == PAGES[page].count("```python") > 0


@pytest.mark.parametrize(("page", "section"), sections_with("```python"))
def test_the_example_prints_what_the_page_shows(start, page, section):
    ((program, output),) = EXAMPLE.findall(section)
    server = start(jetstream=page != "patterns", config="".join(CONFIG.findall(section)) or None)
    # Any other address would reach a broker that this test did not start.
    assert set(re.findall(r"connect\((.*)", program)) <= {f'"{PAGE_URL}")', '":memory:")'}
    program = program.replace(PAGE_URL, f"nats://{HOST}:{server.port}")
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=False)
    assert (result.stdout, result.stderr, result.returncode) == (output, "", 0)


@pytest.mark.parametrize(("page", "section"), sections_with("```conf"))
def test_the_configuration_turns_jetstream_on(start, tmp_path, page, section):
    (config,) = CONFIG.findall(section)
    # A store that the page names would be outside the test's folder.
    assert "store_dir" not in config
    assert start("-sd", str(tmp_path / "store"), config=config).client().api("INFO")["streams"] == 0
