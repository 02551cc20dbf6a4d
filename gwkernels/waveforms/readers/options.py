"""The command-line options that say how to read a file."""

import argparse
import math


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
    for name, largest in (("inclination", "pi"), ("azimuth", "2 pi")):
        parser.add_argument(
            f"--{name}",
            type=_inclination if name == "inclination" else _azimuth,
            metavar="RADIANS",
            help=f"of the observer, up to {largest}, for input with modes (default: {default})",
        )


def _inclination(text: str) -> float:
    return _angle(text, 0.0, math.pi)


def _azimuth(text: str) -> float:
    return _angle(text, -2 * math.pi, 2 * math.pi)


def _angle(text: str, low: float, high: float) -> float:
    rounding = 0.01  # so that 3.1416 passes for pi
    try:
        if low - rounding <= float(text) <= high + rounding:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected radians from {low:.3g} to {high:.3g}, got {text!r}")
