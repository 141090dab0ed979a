"""Reads the code and the sample output in the README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def script_of(page):
    return "\n".join(blocks(page, "python"))


def assert_shows(printed, shown):
    """Assert that ``shown`` is a run of whole lines of ``printed``.

    "..." stands for any text. Decimal numbers may differ, as their last digits do between processors.
    """
    text, sample = (re.sub(r"\d+\.\d+(e[+-]\d+)?", "0.0", each) for each in (printed, shown))
    pattern = ".*?".join(map(re.escape, sample.replace("\n...\n", "\n...").split("...")))
    assert re.search(f"^{pattern}", text, re.DOTALL | re.MULTILINE), f"shown:\n{shown}\nprinted:\n{printed}"
