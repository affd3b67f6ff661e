"""Draws each layer's peak magnitude against the float16 limit."""

import importlib.util
import warnings
from pathlib import Path

import click

from compilespec.core.diagnostics import SpecError, error, printable
from compilespec.core.files import atomic_path
from compilespec.model.magnitudes import FP16_MAX
from compilespec.runtime.tune.result import Peak, Tuning

_FORMATS = (".png", ".svg", ".pdf")
_MOST_LABELS = 80
_LONGEST_LABEL = 48
_ROW_INCHES = 0.26
_SMALLEST_NORMAL = 2.0**-14
_BLUE, _ORANGE, _RED, _GREY = "#2b6cb0", "#dd6b20", "#c53030", "#718096"


def require_drawable(path: str) -> None:
    if Path(path).suffix.lower() not in _FORMATS:
        raise click.BadParameter(f"the name must end in one of {', '.join(_FORMATS)}", param_hint="--plot")
    if importlib.util.find_spec("matplotlib") is None:
        hint = "pip install 'compilespec[plot]'"
        raise SpecError(error("missing-package", "drawing a plot needs matplotlib", hint=hint, file=path))


def draw_peaks(result: Tuning, path: str) -> None:
    """A row for each layer, in the order that they run, with a dot for each of its operators."""
    from matplotlib.figure import Figure

    peaks = [peak for peak in result.peaks if peak.magnitude > 0]
    has_layers = any(peak.layer for peak in peaks)
    layers: dict[str, list[Peak]] = {}
    for peak in peaks:
        layers.setdefault((peak.layer or "(top level)") if has_layers else peak.node, []).append(peak)
    highest = [max(group, key=lambda peak: peak.magnitude) for group in layers.values()]
    left = min([1.0, *(peak.magnitude for peak in peaks)]) / 3
    right = max([FP16_MAX, *(peak.magnitude for peak in peaks)])

    figure = Figure(figsize=(10, 2 + _ROW_INCHES * min(len(layers), _MOST_LABELS)), layout="constrained")
    axes = figure.subplots()
    axes.set_xscale("log")
    axes.set_xlim(left, right * (right / left) ** 0.2)  # with room for the labels
    axes.axvspan(FP16_MAX, axes.get_xlim()[1], color=_RED, alpha=0.06, linewidth=0)
    axes.axvline(FP16_MAX, color=_RED, label=f"float16 limit, {FP16_MAX:g}")
    if left < _SMALLEST_NORMAL:
        axes.axvline(_SMALLEST_NORMAL, color=_RED, linestyle=":", label="float16 loses digits below this")
    axes.barh(range(len(layers)), [peak.magnitude for peak in highest], height=0.6, color=_GREY, alpha=0.2)
    styles = ((False, _BLUE, "o", "operator in 16 bits"), (True, _ORANGE, "D", "operator kept in float32"))
    for is_kept, colour, marker, label in styles:
        rows = enumerate(layers.values())
        dots = [(peak.magnitude, row) for row, group in rows for peak in group if peak.kept == is_kept]
        if dots:
            magnitudes, heights = zip(*dots, strict=True)
            axes.scatter(magnitudes, heights, s=16, color=colour, marker=marker, alpha=0.8, label=label)

    labelled = range(0, len(layers), len(layers) // (_MOST_LABELS + 1) + 1)
    names = list(layers)
    axes.set_yticks(labelled, [_label(names[row]) for row in labelled], parse_math=False, fontsize=9)
    for row in labelled:
        peak = highest[row]
        text = f"  {peak.magnitude:.3g}" + (f" at {_label(peak.node)}" if has_layers else "")
        axes.text(peak.magnitude, row, text, va="center", fontsize=8, parse_math=False)
    axes.set_ylim(max(len(layers), 1) - 0.4, -0.6)
    axes.set_xlabel("largest magnitude in float32, without infinities and masks")
    axes.set_title("Peak magnitude of each layer", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    with atomic_path(path) as temporary, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script that the font lacks
        figure.savefig(temporary, format=Path(path).suffix[1:].lower(), dpi=130)


def _label(name: str) -> str:
    text = printable(name)
    return text if len(text) <= _LONGEST_LABEL else "..." + text[-_LONGEST_LABEL:]
