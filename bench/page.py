#!/usr/bin/env python3
"""Draws the README's headline, and the table of jobs and the chart of docs/performance.md, from bench/measured.json.

Given a run, it first replaces the jobs that the run measured, and lists the run's rows on the page. Each table goes
between the lines `<!-- NAME -->` and `<!-- /NAME -->`. The chart needs matplotlib.
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import results
from results import Result

ROOT = Path(__file__).resolve().parents[1]
MEASURED, README = ROOT / "bench/measured.json", ROOT / "README.md"
PAGE, CHART = ROOT / "docs/performance.md", ROOT / "docs/performance.svg"

# The groups of rows that make the headline.
TITLES = {
    "forward": "Forward",
    "backward": "Backward",
    "options": "Soft cap, varlen and other options",
    "tensors": "Bias and mask tensors",
    "written": "`score_mod` and `mask_mod`",
    "fp8": "FP8 prefill",
    "quantised": "Quantised inside the call",
    "serving": "Paged decode",
    "fp8-cache": "Decode from an FP8 KV cache",
    "latent": "MLA decode",
    "sparse": "Sparse MLA",
    "indexer": "DeepSeek's indexer",
    "wide": "head_dim 512",
    "pytorch/cpu": "Forward on a CPU, f32",
    "cpu-bf16": "Forward on a CPU, bf16",
    "cpu-written": "`score_mod` and `mask_mod` on a CPU, f32",
}
PEERS = {
    "cudnn": "cuDNN",
    "efficient": "memory-efficient SDPA",
    "flash2": "FA2",
    "fa3": "FA3",
    "fa3-fp8": "FA3",
    "fa4": "FA4",
    "flashmla": "FlashMLA",
    "flex": "FlexAttention",
    "flex-fa4": "FlexAttention on FA4",
    "torch": "PyTorch",
}
INTRODUCTION = """\
Each figure is the geometric mean of our speed over that of the fastest peer of each shape, so below 1 we lose.
A burst is a few calls on a rested machine, and sustained calls hold a GPU at its power limit. They also count
the host's time where a kernel is shorter than that, which favours us in decode. FA is FlashAttention.
"""


@dataclass
class Job:
    """Our speed over the fastest peer's on a group of rows: geometric means, and the lowest rows."""

    group: str
    hardware: str
    peers: str
    burst: float
    burst_lowest: float | None = None
    sustained: float | None = None
    sustained_lowest: float | None = None
    note: str = ""

    @property
    def title(self) -> str:
        return TITLES[self.group]


def read_jobs() -> list[Job]:
    return [Job(**fields) for fields in json.loads(MEASURED.read_text())]


def summarised(run: list[Result], hardware: str) -> list[Job]:
    jobs = []
    for group, rows in results.by_group(run).items():
        compared = [row for row in rows if row.ratio]
        if group not in TITLES or not compared:
            continue
        winners = Counter(PEERS[row.fastest_peer] for row in compared if row.fastest_peer)
        peers = ", ".join(name for name, _ in winners.most_common())
        job = Job(group, hardware, peers, results.mean(rows), min(results.ratios(rows)))
        sustained = results.by_group(run, is_sustained=True).get(group, [])
        # The two means must be of the same rows.
        if len(results.ratios(sustained)) == len(compared):
            job.sustained, job.sustained_lowest = results.mean(sustained), min(results.ratios(sustained))
        if missing := [f"`{row.name}`" for row in rows if not row.ratio]:
            job.note = f"The mean leaves out {', '.join(missing)}, where Heedful or every peer did not run."
        jobs.append(job)
    return jobs


def table(header: Sequence[str], lines: Iterable[Sequence[str]], text_columns: int) -> str:
    """Columns of numbers follow those of text. One that is empty throughout is left out."""
    rule = ["---" if column < text_columns else "--:" for column in range(len(header))]
    columns = [column for column in zip(header, rule, *lines, strict=True) if any(column[2:])]
    return "".join(f"| {' | '.join(line)} |\n" for line in zip(*columns, strict=True))


def cell(ratio: float | None) -> str:
    """A large ratio gets one decimal."""
    return "" if ratio is None else f"{ratio:.{1 if ratio >= 2 else 2}f}"


def jobs_table(jobs: list[Job]) -> str:
    lines = [
        [job.title, job.hardware, job.peers]
        + [cell(ratio) for ratio in (job.burst, job.burst_lowest, job.sustained, job.sustained_lowest)]
        for job in jobs
    ]
    header = ["Job", "Hardware", "Fastest peers", "Burst", "Lowest row", "Sustained", "Lowest row"]
    notes = [job.note for job in jobs if job.note]
    return "\n".join([INTRODUCTION, table(header, lines, 3), *notes, ""])


def comparison(row: Result | None) -> list[str]:
    """The fastest peer's figure, ours, and the ratio."""
    if row is None:
        return ["", "", ""]
    return [*(row.figure(name) if name else "none" for name in (row.fastest_peer, row.ours)), cell(row.ratio)]


def rows_table(run: list[Result]) -> str:
    sustained = {row.name: row for row in run if row.sustain}
    lines = []
    for row in run:
        if row.group in TITLES and not row.sustain:
            again = sustained.get(row.name)
            winners = dict.fromkeys(PEERS[each.fastest_peer] for each in (row, again) if each and each.fastest_peer)
            lines.append([f"`{row.name}`", "; ".join(winners), row.unit, *comparison(row), *comparison(again)])
    return table(["Row", "Fastest peer", "Unit", "Peer", "Ours", "Ratio", "Sustained: peer", "ours", "ratio"], lines, 3)


def filled(path: Path, name: str, body: str) -> str:
    """The file's text, with `body` between the lines that `name` marks."""
    block = rf"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)"
    text, count = re.subn(block, lambda _: body, path.read_text(), flags=re.DOTALL)
    if not count:
        raise SystemExit(f"{path} lacks the lines <!-- {name} --> and <!-- /{name} -->")
    return text


def description(jobs: list[Job]) -> str:
    """The chart in words, by which a test tells whether it is current."""
    return "; ".join(
        " ".join(filter(None, [job.title, job.hardware, job.peers, cell(job.burst), cell(job.sustained)]))
        for job in jobs
    )


def draw(jobs: list[Job]) -> None:
    from matplotlib import pyplot  # Only drawing needs it.

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "heedful", "font.size": 10})
    figure, axes = pyplot.subplots(figsize=(10, 4.2), layout="constrained")
    modes: dict[str, list[float | None]] = {
        "burst": [job.burst for job in jobs],
        "sustained": [job.sustained for job in jobs],
    }
    measured = {mode: ratios for mode, ratios in modes.items() if any(ratios)}
    height = 0.7 / len(measured)
    for index, (mode, ratios) in enumerate(measured.items()):
        places = [place - 0.35 + (index + 0.5) * height for place in range(len(jobs))]
        bars = axes.barh(places, [ratio or 0 for ratio in ratios], height, label=mode)
        axes.bar_label(bars, [cell(ratio) for ratio in ratios], padding=3, bbox={"color": "white", "pad": 0})
    axes.set_yticks(range(len(jobs)), [f"{job.title.replace('`', '')} ({job.hardware})" for job in jobs])
    peers = axes.secondary_yaxis("right")
    peers.set_yticks(range(len(jobs)), [job.peers for job in jobs])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=1)
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel("Heedful's speed over the fastest peer's")
    axes.spines["top"].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(CHART, metadata={"Date": None, "Description": description(jobs)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", nargs="?", type=Path, help="what run.py wrote with --out")
    parser.add_argument("--hardware", help="what the tables call the run's hardware, such as H100")
    arguments = parser.parse_args()
    if bool(arguments.run) != bool(arguments.hardware):
        parser.error("give a run and --hardware together, or neither")
    jobs = read_jobs()
    if arguments.run:
        run = results.read(arguments.run)
        jobs = list({job.group: job for job in jobs + summarised(run, arguments.hardware)}.values())
        MEASURED.write_text(json.dumps([asdict(job) for job in jobs], indent=1) + "\n")
        PAGE.write_text(filled(PAGE, "rows", rows_table(run)))
    PAGE.write_text(filled(PAGE, "jobs", jobs_table(jobs)))
    README.write_text(filled(README, "headline", jobs_table(jobs)))
    draw(jobs)


if __name__ == "__main__":
    main()
