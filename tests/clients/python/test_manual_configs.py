"""Every piece of a config file in the manual passes `-t`, whether it is a block or stands in a sentence."""

import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from fault_helpers import Identity

ROOT = Path(__file__).parents[3]
COMPATIBILITY = (ROOT / "docs/reference/compatibility.md").read_text(encoding="utf-8")
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FIRST_KEY = re.compile(r"(?:#.*\n)*([a-z_]+) *(?::\s|=\s|\{)")
# What surrounds a key of each block, by the block's name in compatibility.md.
SURROUNDINGS = {
    "The top": "%s",
    "`corelay`": "corelay { %s }",
    "`jetstream`": "jetstream { %s }",
    "`jetstream.limits`": "jetstream { limits { %s } }",
    "`authorization`": "authorization { %s }",
    "`accounts`": "accounts { A { %s } }",
    "`accounts.jetstream`": "accounts { A { jetstream { %s } } }",
    "`exports`": "accounts { A { exports: [{ service: a, %s }] } }",
    "`tls`": "tls { cert_file: server.pem, key_file: server.key, %s }",
    "`ocsp`": "ocsp { %s }",
    "`websocket`": "websocket { port: 8080, no_tls: true, %s }",
}
# The syntax of an entry, a stream's setting that has a key's name, and a key that the manual shows as refused.
NOT_VALID = {"key: value", "key = value", "compression: s2", "verify_cert_and_check_known_urls: true"}


def surroundings_of(key: str) -> list[str]:
    rows = re.findall(r"^\| (.+?) \|(.*)", COMPATIBILITY, re.MULTILINE)
    return [SURROUNDINGS[block] for block, keys in rows if block in SURROUNDINGS and f"`{key}`" in keys]


def snippets(page: str) -> Iterator[tuple[str, list[str]]]:
    """Each `conf` block, and whatever other code begins with a key, with the places where it may stand."""
    blocks = FENCED.findall(page)
    yield from ((text, ["%s"]) for language, text in blocks if language == "conf")
    spans = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", FENCED.sub("", page))]
    for text in dict.fromkeys([text for language, text in blocks if not language] + spans):
        key = FIRST_KEY.match(text)
        is_output = text.startswith("corelay: ")
        if key and not is_output and text not in NOT_VALID and (places := surroundings_of(key[1])):
            yield text, places


CASES = [
    pytest.param(text, places, id=f"{path.relative_to(ROOT)}: {text.splitlines()[0]}")
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
    for text, places in snippets(path.read_text(encoding="utf-8"))
]


def test_blocks_and_pieces_of_sentences_are_found():
    page = "Set `jetstream { sync: 2m }` or `spin: 0`, not `discard: new`.\n```\n# a\nport: 1\n```\n```conf\nx\n```\n"
    assert [text for text, _ in snippets(page)] == ["x\n", "# a\nport: 1\n", "jetstream { sync: 2m }", "spin: 0"]


@pytest.mark.parametrize(("text", "places"), CASES)
def test_the_snippet_passes_the_check(tmp_path, text, places):
    for name in ("ca", "server", "web"):
        Identity(tmp_path, name, is_ca=name == "ca")
    variables = dict.fromkeys(re.findall(r"\$([A-Z_]+_HASH)", text), "secret")

    def problems(config: str) -> str:
        (tmp_path / "manual.conf").write_text(config, encoding="utf-8")
        command = [os.environ["SERVER_BIN"], "-t", "-c", "manual.conf"]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False)
        return f"status {done.returncode}: {done.stderr}" if done.returncode else ""

    found = [problems(place % text) for place in places]
    assert "" in found, found
