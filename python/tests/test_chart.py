"""The performance page, its chart and the README say the same."""

import csv
import re
import runpy
import statistics
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
chart = runpy.run_path(str(ROOT / "bench/chart.py"))
PAGE = (ROOT / "docs/performance.md").read_text()
TABLES = chart["ratios"](PAGE)


def test_the_page_has_every_workload():
    with (ROOT / "bench/workloads.csv").open() as file:
        workloads = {(row["group"], row["name"]) for row in csv.DictReader(file)}
    assert {(title.lower(), name) for title, rows in TABLES.items() for name in rows} == workloads


def test_the_chart_is_current():
    assert chart["description"](TABLES) in (ROOT / "docs/performance.svg").read_text(), "run bench/chart.py"


@pytest.mark.parametrize("title", TABLES)
def test_the_mean_is_that_of_the_rows(title):
    mean = re.search(rf"\*\*{title}\*\*[^|]*?geometric mean (\d\.\d\d)", PAGE)[1]
    assert float(mean) == pytest.approx(statistics.geometric_mean(TABLES[title].values()), abs=0.01)
    assert f"{mean}×" in (ROOT / "README.md").read_text()
