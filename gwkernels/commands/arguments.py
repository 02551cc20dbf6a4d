"""The options and the argument types that several commands share."""

import argparse
from collections.abc import Callable
from contextlib import suppress

# Just past pi and 2 pi, so that rounded values pass and degrees do not.
_ANGLES = {"inclination": (0.0, 3.15), "azimuth": (-6.3, 6.3)}


def add_engine_arguments(parser: argparse.ArgumentParser, rule: str | None = None) -> None:
    """The options that `Forecaster.load` takes.

    A command that chooses the model itself gives its `rule` for the help, and gets None by default.
    """
    add = parser.add_argument
    add(
        "--model",
        default=None if rule else "compact",
        help="compact, compact-aligned, modes, bridge, higher-modes, quadrupole or a file "
        f"(default: {rule or 'compact'})",
    )
    add("--device", help="cpu, cuda or cuda:N (default: where the fastest engine that can run is)")
    add("--backend", choices=("native", "reference"), help="default: native, if it can run")
    add("--precision", choices=("mixed", "float32", "float64"), help="default: the engine's own")


def add_layout_arguments(parser: argparse.ArgumentParser) -> None:
    """The options of `read_source`."""
    parser.add_argument(
        "--columns",
        metavar="ROLES",
        help="what the columns or arrays hold: in order, as time,amplitude,phase, or by name, as "
        "time=t,strain=h. Roles: time, plus, cross, real, imag, amplitude, phase, strain, skip",
    )
    parser.add_argument(
        "--mode22", action="store_true", help="the series is the (2,2) mode, not a projected strain"
    )


def add_direction_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    """The direction from which modes are seen."""
    for name, span in _ANGLES.items():
        parser.add_argument(
            f"--{name}",
            type=bounded(*span, "radians"),
            metavar="RADIANS",
            help=f"of the observer, for input with modes (default: {default})",
        )


def positive_int(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def whole_number(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 up, got {text!r}")
    return int(text)


def bounded(low: float, high: float, what: str) -> Callable[[str], float]:
    """An argparse type for a number within a span."""

    def parse(text: str) -> float:
        with suppress(ValueError):
            if low <= float(text) <= high:
                return float(text)
        raise argparse.ArgumentTypeError(f"expected {what} from {low:g} to {high:g}, got {text!r}")

    return parse
