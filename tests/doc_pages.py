"""The manual's pages, and the code blocks in them."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@dataclass(frozen=True)
class CommandLine:
    arguments: list[str]
    status: int
    """0, unless its comment says `exits N`."""

    @classmethod
    def of(cls, line):
        status = line.partition("# exits ")[2][:1]
        return cls(shlex.split(line, comments=True)[1:], int(status or 0))


def blocks(page, *languages):
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    return [token.content for token in tokens if token.type == "fence" and token.info in languages]


def command_lines(page):
    lines = "".join(blocks(page, "sh", "bash", "console", "")).replace("\\\n", " ").splitlines()
    commands = [part.strip() for line in lines for part in line.split("&&")]
    return [CommandLine.of(each) for each in commands if each.startswith("quantledger ")]
