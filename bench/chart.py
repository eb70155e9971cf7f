#!/usr/bin/env python3
"""Draws docs/performance.svg from the tables of docs/performance.md that are titled with a geometric mean."""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
TITLED_TABLE = re.compile(r"^\*\*([^*]+)\*\*[^|]*?geometric mean[^|]*\n\n((?:\|.*\n)+)", re.MULTILINE)


def ratios(page: str) -> dict[str, dict[str, float]]:
    """For each title, each workload's last column."""
    tables = {}
    for title, table in TITLED_TABLE.findall(page):
        rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
        tables[title] = {row[0]: float(row[-1]) for row in rows}
    return tables


def description(tables: dict[str, dict[str, float]]) -> str:
    """The chart in words, by which a test tells whether it is current."""
    return "; ".join(
        f"{title}: " + ", ".join(f"{name} {ratio:.2f}" for name, ratio in rows.items())
        for title, rows in tables.items()
    )


def draw(tables: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib import pyplot  # Only drawing needs it.

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "heedful", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(11, 4.2), layout="constrained")
    places: list[int] = []
    for gaps, (title, rows) in enumerate(tables.items()):
        own = range(len(places) + gaps, len(places) + gaps + len(rows))
        axes.bar(own, list(rows.values()), label=title)
        places += own
    axes.set_xticks(places, [name for rows in tables.values() for name in rows], rotation=60, ha="right")
    axes.axhline(1, color="black", linewidth=1)
    axes.set_ylabel("our speed over the best peer's")
    axes.margins(x=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(tables), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Description": description(tables)})


if __name__ == "__main__":
    draw(ratios((DOCS / "performance.md").read_text()), DOCS / "performance.svg")
