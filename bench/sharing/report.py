"""Results as a table and as a latency plot."""

from pathlib import Path

import numpy as np

COLUMNS = (
    "| {:<38} | {:<14} | {:>5} | {:>5} | {:>5} | {:>6} | {:>4} | {:>12} | {:>5} | {:>8} | {:>10} |"
)
TITLES = "Pair,Mode,Mean,p50,p95,p99,Job,From arrival,Count,Alone ms,Same reply".split(",")
HEADER = "\n".join([COLUMNS.format(*TITLES), COLUMNS.format(*["---"] * len(TITLES))])
SAMPLES_FOR_P99 = 1000


def ratio(result: dict, percentile: float, of: str = "latency") -> float:
    served, alone = (np.percentile(result[side][of], percentile) for side in ("served", "alone"))
    return float(served / alone)


def row(result: dict) -> str:
    """With too few samples for a p99, it is in brackets and the ratio from arrival is at p95."""
    count = len(result["served"]["latency"])
    tail = 99 if len(result["served"]["from arrival"]) >= SAMPLES_FOR_P99 else 95
    p99 = f"{ratio(result, 99):.2f}"
    return COLUMNS.format(
        result["pair"],
        result["mode"],
        f"{np.mean(result['served']['latency']) / np.mean(result['alone']['latency']):.2f}",
        f"{ratio(result, 50):.2f}",
        f"{ratio(result, 95):.2f}",
        p99 if count >= SAMPLES_FOR_P99 else f"({p99})",
        f"{result['job']:.2f}",
        f"{ratio(result, tail, of='from arrival'):.2f}",
        count,
        f"{1000 * np.median(result['alone']['latency']):.2f}",
        f"{sum(result['same'])}/{len(result['same'])}" if result["same"] else "",
    )


def plot(results: list[dict], gpu: str, path: Path, columns: int = 3) -> None:
    """For each pair, latency by percentile under each mode."""
    from matplotlib.figure import Figure

    pairs = list(dict.fromkeys(result["pair"] for result in results))
    modes = list(dict.fromkeys(result["mode"] for result in results))
    columns = min(columns, len(pairs))
    rows = -(-len(pairs) // columns)
    figure = Figure(figsize=(4.4 * columns, 3.4 * rows), layout="constrained")
    figure.suptitle(f"Server latency over the card to itself, on an {gpu}")
    percentiles = 100 - np.geomspace(90, 1, 60)

    for index, pair in enumerate(pairs):
        first = figure.axes[0] if figure.axes else None
        axes = figure.add_subplot(
            rows, columns, index + 1, title=pair, xlabel="percentile", sharey=first
        )
        for result in (result for result in results if result["pair"] == pair):
            axes.loglog(
                100 / (100 - percentiles),
                [ratio(result, percentile) for percentile in percentiles],
                color=f"C{modes.index(result['mode'])}",
                label=f"{result['mode']} (job {result['job']:.2f})",
            )
        axes.minorticks_off()
        axes.set_xticks([2, 10, 20, 100], ["50", "90", "95", "99"])
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    ticks = [tick for tick in (1, 1.5, 2, 3, 5, 10, 20, 50) if tick <= axes.get_ylim()[1]]
    axes.set_yticks(ticks, [f"{tick}x" for tick in ticks])
    figure.savefig(path, dpi=100)
