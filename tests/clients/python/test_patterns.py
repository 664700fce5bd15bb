"""Every example in docs/patterns.md prints what the page says it does."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from wire import HOST

PAGE = (Path(__file__).parents[3] / "docs" / "patterns.md").read_text(encoding="utf-8")
PAGE_URL = "nats://127.0.0.1:4222"
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n\n```text\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SECTIONS = dict(section.split("\n", 1) for section in PAGE.split("\n## ")[1:])


def test_no_example_goes_unchecked():
    assert len(SECTIONS) == PAGE.count("```python") > 0


@pytest.mark.parametrize("heading", SECTIONS)
def test_the_example_prints_what_the_page_shows(server, heading):
    ((program, output),) = EXAMPLE.findall(SECTIONS[heading])
    # Any other address would reach a broker that this test did not start.
    assert program.count(f'connect("{PAGE_URL}")') == program.count("connect(")
    program = program.replace(PAGE_URL, f"nats://{HOST}:{server.port}")
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=False)
    assert (result.stdout, result.stderr, result.returncode) == (output, "", 0)
