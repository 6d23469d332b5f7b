"""The rounds of benches/languages/run, and their tables."""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import cells
import large
from cells import Cell

SIZES = {32: "32 B", 200: "200 B", 4096: "4 KiB", 1 << 20: "1 MiB"}
TITLES = {
    "stream": "Stream",
    "ping-pong": "Pub/sub round trip",
    "call": "Request round trip",
    "pipeline": "Requests, many in flight",
    "rust": "Rust",
    "async": "Async",
    "c": "C",
    "cpp": "C++",
    "python": "Python",
    "rows": "Python rows",
    "commands": "Commands",
}
# The nanoseconds of each round, by language and way to wait.
Row = dict[str, dict[str, list[float]]]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benches/languages/run", description="Each LIST has commas between its words.")

    def add_list(flag: str, choices: Sequence[object], default: list[str] | None = None) -> None:
        names = {str(choice): choice for choice in choices}

        def words(text: str) -> list[object]:
            if unknown := set(text.split(",")) - set(names):
                raise argparse.ArgumentTypeError(f"{unknown.pop()!r} is not one of {', '.join(names)}")
            return [names[word] for word in dict.fromkeys(text.split(","))]

        about = ", ".join(names) + (f" (default: {','.join(default)})" if default else "")
        parser.add_argument(flag, type=words, default=default or choices, metavar="LIST", help=about)

    parser.add_argument("programs", type=Path, help=argparse.SUPPRESS)
    add_list("--works", [*cells.WORKS, "queued", "large"])
    add_list("--fabrics", cells.FABRICS, ["shm", "tcp", "udp", "multicast"])
    add_list("--languages", list(cells.LANGUAGES))
    add_list("--sizes", list(SIZES))
    add_list("--waits", ["spin", "block"])
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--seconds", type=float, default=0.01, help="of each cell in each round (default: 0.01)")
    parser.add_argument("--host", default="127.0.0.1", help="this host's address on the RDMA device")
    parser.add_argument("--out", type=Path, metavar="FILE", help="save every round as JSON")
    parser.add_argument("--show", type=Path, metavar="FILE", help="print a saved run's tables, and time nothing")
    flags = parser.parse_args()
    if flags.rounds < 1 or not 0 < flags.seconds <= 1:
        parser.error("--rounds is 1 or more, and --seconds is above 0 and at most 1")
    return flags


def calibrate(run: cells.Timer, size: int, seconds: float) -> int:
    """How many messages take about `seconds`."""
    count = max(2, (64 << 10) // size if seconds > 0.02 else 2)
    while True:
        count, taken = run(size, count)
        if taken > seconds / 4 and (taken := min(taken, run(size, count)[1])) > seconds / 4:
            return max(2, round(count * seconds / taken))
        count *= 8 if taken < seconds / 16 else 3


def measure(flags: argparse.Namespace) -> list[dict[str, object]]:
    """Each round times every cell once, so that a row's languages run within a second of each other."""
    languages = dict.fromkeys(["rust", *flags.languages])
    wanted = [Cell(*cell) for cell in product(flags.works, flags.fabrics, flags.waits, languages)]
    counts, times = {}, defaultdict(list)
    for _, cell in product(range(flags.rounds), filter(Cell.exists, wanted)):
        is_command = cell.language == "commands"
        try:
            with (cells.commands if is_command else cells.drivers)(flags.programs, cell, flags.host) as run:
                for size in flags.sizes:
                    if (cell, size) not in counts:
                        # A command's summary has only milliseconds.
                        counts[cell, size] = calibrate(run, size, flags.seconds * (3 if is_command else 1))
                    elif not is_command:
                        run(size, max(4, counts[cell, size] // 3))
                    count, taken = run(size, counts[cell, size])
                    times[cell, size].append(round(taken * 1e9 / count, 2))
        except (RuntimeError, OSError, subprocess.TimeoutExpired) as cause:
            sys.exit(f"{' '.join(cell)}: {cause}")
    return [{**cell._asdict(), "size": size, "ns": rounds} for (cell, size), rounds in times.items()]


def digits(number: float) -> str:
    return f"{number:.{(number < 99.5) * (number < 9.95)}f}"


def duration(ns: float) -> str:
    scale, unit = (1, "ns") if ns < 999.5 else (1e3, "µs") if ns < 999_500 else (1e6, "ms")
    return f"{digits(ns / scale)} {unit}"


def print_tables(results: dict[str, Any]) -> None:
    """Rust's time for a message, and the others' as the median of its multiples. Each way to wait has a figure."""
    tables: dict[str, dict[tuple[str, int], Row]] = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    for it in results["cells"]:
        tables[it["work"]][it["fabric"], it["size"]][it["language"]][it["wait"]] = it["ns"]

    def figures(row: Row, language: str) -> str:
        if language == "rust":
            return " / ".join(duration(statistics.median(rounds)) for rounds in row["rust"].values())
        ratios = (
            [ours / rust for ours, rust in zip(rounds, row["rust"][wait], strict=True)]
            for wait, rounds in row[language].items()
        )
        return " / ".join(digits(statistics.median(each)) for each in ratios)

    for work, rows in tables.items():
        languages = [language for language in cells.LANGUAGES if any(language in row for row in rows.values())]
        print(f"| {TITLES[work]} | " + " | ".join(TITLES.get(language, language) for language in languages) + " |")
        print("|---" * (1 + len(languages)) + "|")
        for (fabric, size), row in rows.items():
            print(f"| {fabric}, {SIZES[size]} | " + " | ".join(figures(row, language) for language in languages) + " |")
        print()
    if results["queued"]:
        print("| Python, queued messages | verbus | Against | Ratio (quartiles) |\n|---|---|---|---|")
    for it in results["queued"]:
        ours, theirs = (f"{digits(statistics.median(side) / 1e6)} M/s" for side in zip(*it["rounds"], strict=True))
        # The inclusive method is that of harness/src/stats.rs.
        ratios = statistics.quantiles((ours / theirs for ours, theirs in it["rounds"]), method="inclusive")
        low, middle, high = map(digits, ratios)
        print(f"| {it['work']} | {ours} | {it['against']} {theirs} | {middle} ({low} to {high}) |")
    if rates := results.get("large"):
        print(f"\n| Python on TCP, 1 MiB | GB/s | Ratio to {large.PEER} (quartiles) |\n|---|---|---|")
        for style, rounds in rates.items():
            each = (ours / theirs for ours, theirs in zip(rounds, rates[large.PEER], strict=True))
            low, middle, high = statistics.quantiles(each, method="inclusive")
            print(f"| {style} | {statistics.median(rounds) / 1e9:.2f} | {middle:.2f} ({low:.2f} to {high:.2f}) |")


def main() -> None:
    flags = parse()
    if flags.show:
        return print_tables(json.loads(flags.show.read_text()))
    cpu = "".join(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1])
    describe = ["git", "-C", os.path.dirname(__file__), "describe", "--always", "--dirty"]
    results: dict[str, object] = {
        "format": 2,
        "benchmark": "languages",
        "commit": os.environ.get("VERBUS_COMMIT")
        or subprocess.run(describe, capture_output=True, text=True).stdout.strip(),
        "machine": {"cpu": cpu, "cpus": os.cpu_count(), "kernel": platform.release()},
        "emulated": cpu.startswith("QEMU TCG"),
        "versions": {"python": platform.python_version(), **{name: version(name) for name in ("numpy", "pyzmq")}},
        "queued": [],
    }
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VERBUS_DIR"] = folder
        results["cells"] = measure(flags)
        if "large" in flags.works:
            results["large"] = large.measure()
        if "queued" in flags.works:
            # Only now, since NumPy starts threads.
            import queued

            results["queued"] = queued.measure()
    if flags.out:
        flags.out.write_text(json.dumps(results) + "\n")
    print_tables(results)


if __name__ == "__main__":
    main()
