"""Prints the tables of `bench` and `search`."""

from collections.abc import Sequence

import click

from compilespec.cli.terminal import print_lines, print_table
from compilespec.cli.tune_text import verdict
from compilespec.tuning.bench import Measurement
from compilespec.tuning.search import Search


def print_measurements(results: Sequence[Measurement]) -> None:
    numbers = {each.name: str(number) for number, each in enumerate(results, 1)}
    rows = [
        (
            numbers[each.name],
            each.name,
            _milliseconds(each.median) + (f" ±{each.spread:.0%}" if each.spread is not None else ""),
            _milliseconds(each.p95),
            _speed(each)
            + (f", tie with {', '.join(numbers[name] for name in each.ties)}" if each.ties else ""),
            _figure(each.throughput, ",.1f"),
            _figure(each.error, ".2g"),
            *map(_mebibytes, (each.size, each.peak_memory)),
            _figure(each.first_result, ".2f", " s"),
        )
        for each in results
    ]
    print_table(
        ("", "spec", "median", "p95", "speed", "calls/s", "error", "size", "memory", "first result"), rows
    )
    for each in (each for each in results if _remark(each)):
        print_lines(f"{numbers[each.name]}: {_remark(each)}")


def print_search(result: Search) -> None:
    def rows(results: Sequence[Measurement]) -> list[tuple[str, ...]]:
        return [
            (
                each.name,
                _speed(each),
                _figure(each.error, ".2g"),
                "the winner" if each == result.winner else _remark(each),
            )
            for each in results
        ]

    print_table(("Pareto front", "speed", "error", ""), rows(result.front))
    if others := [each for each in result.trials if each not in result.front]:
        click.echo()
        print_table(
            ("also tried", "speed", "error", ""), rows(sorted(others, key=lambda each: -(each.speedup or 0)))
        )
    click.echo()
    winner = result.winner
    held_out = "nothing" if result.error_held_out is None else f"{result.error_held_out:.2g}"
    print_lines(
        f"{winner.name}: {_speed(winner)}, with an error of {winner.error:.2g} ({held_out} held out)."
    )
    print_lines(verdict(result))
    if not result.is_complete:
        click.echo("The search was cut short, so this is the best so far.")


def _remark(result: Measurement) -> str:
    tolerance = result.spec.tolerance
    is_beyond = tolerance and (result.error or 0) > tolerance
    remarks = [f"failed: {result.failure}"] if result.failure else []
    remarks += (f"substituted: {each}" for each in result.substitutions)
    return "; ".join([*remarks, *(["beyond the tolerance"] if is_beyond else [])])


def _speed(result: Measurement) -> str:
    return _figure(result.speedup, ".2f", "x")


def _milliseconds(seconds: float | None) -> str:
    return _figure(seconds and seconds * 1000, ",.0f" if (seconds or 0) >= 0.1 else ".3g", " ms")


def _mebibytes(size: int | None) -> str:
    return _figure(size and size / 2**20, ",.1f" if (size or 0) >= 2**20 else ".2g", " MiB")


def _figure(value: float | None, form: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{unit}"
