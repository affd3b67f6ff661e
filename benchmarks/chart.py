"""Draws docs/speed-and-error.png from the int8 table in docs/benchmarks.md.

python benchmarks/chart.py
"""

import re
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator

DOCS = Path(__file__).parent.parent / "docs"
OURS, PEER = "#1f6feb", "#8a8a8a"
SHOWN = {
    "`quantize_dynamic`": ("quantize_dynamic", PEER, "s"),
    "NNCF": ("NNCF", PEER, "^"),
    "dynamic": ("dynamic", OURS, "o"),
    "static": ("static", OURS, "D"),
}


def measured():
    """Gives each model's methods, with their speed at batch 8 and their mean error."""
    text = (DOCS / "benchmarks.md").read_text("utf-8")
    table = re.search(r"^\| Model \| Method \| Batch 8 .*\n.*\n((?:\|.*\n)+)", text, re.MULTILINE)[1]
    found, model = {}, None
    for line in table.splitlines():
        name, method, speed, _, error, *_ = (cell.strip() for cell in line.split("|")[1:])
        model = name or model
        found.setdefault(model, {})[method] = float(speed), float(error)
    return found


def draw(axes, methods):
    for method, (label, colour, marker) in SHOWN.items():
        speed, error = methods[method]
        prefix = "compilespec, " if colour == OURS else ""
        axes.plot(error, speed, marker, color=colour, markersize=8, label=prefix + label)
        if skipping := methods.get(f"{method}, skipping"):
            axes.plot([error, skipping[1]], [speed, skipping[0]], ":", color=colour, linewidth=1)
            hollow = {"color": colour, "markersize": 8, "markerfacecolor": "white"}
            axes.plot(*skipping[::-1], marker, label=f"{label}, padding skipped", **hollow)
    axes.set(xscale="log", xlabel="mean error (lower is better)")
    axes.margins(x=0.2, y=0.15)
    axes.set_ylim(bottom=1)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.spines[["top", "right"]].set_visible(False)


def main():
    models = measured()
    figure = Figure(figsize=(11, 4.1), layout="constrained")
    panels = figure.subplots(1, len(models), sharey=True)
    for axes, (model, methods) in zip(panels, models.items(), strict=True):
        draw(axes, methods)
        axes.set_title(model)
    panels[0].set(ylabel="times as fast as float32", ylim=(1, 5))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(DOCS / "speed-and-error.png", dpi=110)


if __name__ == "__main__":
    main()
