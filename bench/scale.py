"""Forming jobs of simulated nodes."""

import functools
import itertools
import json
import math
import subprocess
import sys
from collections import defaultdict

from launchers import LAUNCHERS, commands_of, launch_seconds
from measures import ROOT, Sample, Scoreboard, alternate

SIZES = [8, 64, 512, 1638, 4096, 16384]
PLOT = ROOT / "build" / "scale.svg"


def draw(times: list[Sample], torchrun: Sample) -> str:
    """On two logarithmic axes."""

    def x(nodes: float) -> int:
        return round(70 + 47 * math.log2(nodes / 8))

    def y(seconds: float) -> int:
        return round(300 - 65 * math.log10(seconds / 0.002))

    def label(left: int, top: int, words: str, anchor: str = "middle") -> str:
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}">{words}</text>'

    points = [(x(nodes), y(sample.median)) for nodes, sample in zip(SIZES, times, strict=True)]
    parts = ['<rect width="640" height="350" fill="white"/>', label(330, 20, "Time to form, check and finish a job")]
    for seconds in (0.01, 0.1, 1, 10):
        parts += [f'<path d="M60 {y(seconds)}H610" stroke="#ddd"/>', label(54, y(seconds) + 4, f"{seconds} s", "end")]
    parts += [label(x(nodes), 320, f"{nodes:,}") for nodes in SIZES] + [label(330, 340, "nodes")]
    parts.append(f'<polyline points="{" ".join(f"{a},{b}" for a, b in points)}" fill="none" stroke="#1769aa"/>')
    parts += [f'<circle cx="{a}" cy="{b}" r="4" fill="#1769aa"/>' for a, b in points]
    parts.append(label(points[3][0] + 10, points[3][1] + 18, "gpulaunch, simulated nodes", "start"))
    parts.append(f'<circle cx="{x(8)}" cy="{y(torchrun.median)}" r="4" fill="#c2410c"/>')
    parts.append(label(x(8) + 10, y(torchrun.median) - 6, "torchrun, 8 nodes", "start"))
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 350" width="640" font-family="sans-serif">'
    return "\n".join([opening, '<g font-size="13">', *parts, "</g></svg>\n"])


def scale(board: Scoreboard) -> None:
    peaks: dict[int, list[float]] = defaultdict(list)
    turns: dict[int, list[tuple[str, float]]] = {}

    def form(nodes: int) -> float:
        figures = json.loads(subprocess.check_output([ROOT / "build" / "swarm", str(nodes), "0"]))
        if figures["alarms"]:
            sys.exit(f"A healthy job of {nodes} nodes raised alarms: {figures['alarms']}")
        turns[nodes] = figures["seconds_at"]
        peaks[nodes].append(figures["mebibytes"])
        return float(figures["seconds"])

    ours = {f"{nodes} nodes": functools.partial(form, nodes) for nodes in SIZES}
    torchrun, *times = alternate(
        3, {"torchrun, 8 nodes": lambda: launch_seconds(commands_of(*LAUNCHERS["torchrun"]), 8, 1)} | ours
    )
    print("Forming a job:", *times, sep="\n  ")
    moments = turns[SIZES[-1]]
    deciding = sum(end - start for (_, start), (what, end) in itertools.pairwise(moments) if what == "decided")
    print(f"  Of the last: {moments[0][1]:.3g} s to join, {deciding:.3g} s in the leader, and the rest in the server")
    board.compare("Time", times[-1], torchrun, at_most=1)
    board.compare("Time", times[-1], times[SIZES.index(1638)], at_most=12)
    most, tenth = (Sample(f"{nodes} nodes", peaks[nodes], "MiB") for nodes in (16384, 1638))
    board.compare("Node rank 0's memory at its peak", most, tenth, at_most=12)
    PLOT.write_text(draw(times, torchrun))
    print(f"The plot is in {PLOT}")
