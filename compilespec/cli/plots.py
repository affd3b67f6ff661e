"""The plots of `evaluate`, `tune` and `bench`."""

import importlib.util
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from compilespec.cli.options import check_destination
from compilespec.core.diagnostics import SpecError, error, printable
from compilespec.core.files import atomic_path
from compilespec.core.settings import Settings
from compilespec.model.magnitudes import FP16_MAX, FP16_SMALLEST_NORMAL
from compilespec.tuning.result import Peak, Tuning

if TYPE_CHECKING:
    from compilespec.accuracy.evaluation import Evaluation
    from compilespec.tuning.bench import Measurement

_FORMATS = (".png", ".svg", ".pdf")
_MOST_LABELS = 80
_LONGEST_LABEL = 48
_ROW_INCHES = 0.26
_CROWDED = 0.025  # of an axis: nearer than this, two labels would overlap
_BLUE, _ORANGE, _RED, _GREY = "#2b6cb0", "#dd6b20", "#c53030", "#718096"


def require_drawable(path: str | None, spec: Settings, *given: Any) -> None:
    """Refuses a plot that cannot be written. `given` are the command's models, batches and other outputs."""
    if path is None:
        return
    if Path(path).suffix.lower() not in _FORMATS:
        raise click.BadParameter(f"the name must end in one of {', '.join(_FORMATS)}", param_hint="--plot")
    if importlib.util.find_spec("matplotlib") is None:
        hint = "pip install 'compilespec[plot]'"
        raise SpecError(error("missing-package", "drawing a plot needs matplotlib", hint=hint, file=path))
    check_destination("--plot", path, spec, *given)


def draw_peaks(result: Tuning, path: str) -> None:
    """Draws a row for each layer, in the order that they run, with a dot for each of its operators."""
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
    if left < FP16_SMALLEST_NORMAL:
        axes.axvline(FP16_SMALLEST_NORMAL, color=_RED, linestyle=":", label="float16 loses digits below this")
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
    _save(figure, path)


def draw_measurements(results: "Sequence[Measurement]", path: str) -> None:
    """Draws latency against error. The legend also names the candidates that cannot be drawn."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5 + _ROW_INCHES * len(results)), layout="constrained")
    axes = figure.subplots()
    points: dict[int, tuple[float, float]] = {}
    for number, each in enumerate(results, 1):
        name = f"{number}. {_label(each.name, 2 * _LONGEST_LABEL)}"
        if not each.median or not each.p95 or each.error is None or not math.isfinite(each.error):
            why = "it failed" if each.failure else "its error is " + ("infinite" if each.error else "unknown")
            axes.errorbar([], [], linestyle="", label=f"{name} (not drawn: {why})")
            continue
        points[number] = each.error, each.median * 1000
        tail = [[0.0], [max(each.p95 - each.median, 0) * 1000]]
        marker, name = ("x", f"{name} (substituted)") if each.substitutions else ("o", name)
        axes.errorbar(*points[number], tail, marker=marker, linestyle="", capsize=3, label=name)
    tolerances = sorted({each.spec.tolerance for each in results if each.spec.tolerance})
    for tolerance in tolerances:
        axes.axvline(tolerance, color=_RED, linestyle=":", label=f"tolerance, {tolerance:g}")
    errors = [*tolerances, *(found for found, _ in points.values() if found)] or [1.0]
    linear = 10.0 ** math.floor(math.log10(min(errors)))  # so that an error of 0 has a place
    axes.set_xscale("symlog", linthresh=linear)
    axes.set_xlim(-linear / 5, max(errors) * 3)
    axes.set_ylim(bottom=0)
    _number_points(axes, points)
    axes.set_xlabel(f"error ({', '.join(sorted({each.spec.metric for each in results}))})")
    axes.set_ylabel("milliseconds for a call (median, to p95)")
    axes.set_title("Latency against error", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    for text in figure.legend(loc="outside lower left", frameon=False, fontsize=9).get_texts():
        text.set_parse_math(False)
    _save(figure, path)


def draw_errors(result: "Evaluation", path: str) -> None:
    """Draws each batch's error, in order. An infinite one is marked at the top."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    errors, limit = dict(enumerate(result.errors, 1)), result.tolerance or math.inf
    finite = {number: each for number, each in errors.items() if math.isfinite(each)}
    top = max([*finite.values(), result.tolerance or 0]) * 1.15 or 1.0
    kinds = (
        (
            {n: each for n, each in finite.items() if each <= limit},
            _BLUE,
            "o",
            "within it" if result.tolerance else "compared",
        ),
        ({n: each for n, each in finite.items() if each > limit}, _RED, "D", "beyond it"),
        (dict.fromkeys(errors.keys() - finite.keys(), top), _RED, "^", "NaN, infinite or of another shape"),
    )
    if result.tolerance:
        axes.axhline(result.tolerance, color=_RED, linestyle=":", label=f"tolerance, {result.tolerance:g}")
    for dots, colour, marker, label in (each for each in kinds if each[0]):
        style: dict[str, Any] = {
            "s": 22 if len(errors) < 500 else 6,
            "color": colour,
            "marker": marker,
            "clip_on": False,
        }
        axes.scatter(list(dots), list(dots.values()), label=f"{len(dots):,} {label}", **style)
    if math.isfinite(result.mean):
        axes.axhline(result.mean, color=_GREY, linewidth=1, label=f"mean, {result.mean:.3g}")
    number = max(errors, key=errors.__getitem__)
    is_late = number > len(errors) / 2
    axes.annotate(
        _label(result.batches[number - 1].name),
        (number, min(errors[number], top)),
        (-7 if is_late else 7, 0),
        textcoords="offset points",
        ha="right" if is_late else "left",
        va="center",
        fontsize=9,
        parse_math=False,
    )
    axes.set_ylim(min([0.0, *finite.values()]), top)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("batch, in order")
    axes.set_ylabel(f"error ({_label(result.metric)})", parse_math=False)
    axes.set_title("Error of each batch against the source model", loc="left", pad=12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    _save(figure, path)


def _number_points(axes: Any, points: Mapping[int, tuple[float, float]]) -> None:
    """Labels the points. Those that overlap share a label."""
    place = (axes.transScale + axes.transLimits).transform
    crowds: dict[tuple[float, float], list[str]] = {}
    for number, point in points.items():
        near = (each for each in crowds if math.dist(place(each), place(point)) < _CROWDED)
        crowds.setdefault(next(near, point), []).append(str(number))
    for point, numbers in crowds.items():
        axes.annotate(", ".join(numbers), point, (6, 0), textcoords="offset points", va="center", fontsize=9)


def _save(figure: Any, path: str) -> None:
    with atomic_path(path) as temporary, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script that the font lacks
        figure.savefig(temporary, format=Path(path).suffix[1:].lower(), dpi=130)


def _label(name: str, longest: int = _LONGEST_LABEL) -> str:
    text = printable(name)
    return text if len(text) <= longest else "..." + text[-longest:]
