"""Reading the manual's pages, and following their examples."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"


def read(page):
    return page.read_text(encoding="utf-8")


def follow(page):
    """Write the page's files into the working directory, and return its commands."""
    text = read(page)
    files = re.findall(r'```\w+ title="(.*?)"\n(.*?)```', text, re.DOTALL)
    scripts = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    assert len(files) + len(scripts) == text.count("```") / 2
    for name, contents in files:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(contents, encoding="utf-8")
    lines = "".join(scripts).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines]
