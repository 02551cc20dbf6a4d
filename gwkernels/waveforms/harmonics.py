"""Spherical harmonics of spin weight -2, in LAL's convention."""

from math import comb, factorial, pi, sqrt

import numpy as np
from numpy.typing import ArrayLike, NDArray


def harmonic(
    ell: int, m: int, inclination: ArrayLike, azimuth: ArrayLike
) -> NDArray[np.complex128]:
    """Return the harmonic (ell, m) at angles in radians, which broadcast against each other."""
    if ell < 2 or abs(m) > ell:
        raise ValueError(f"there is no mode ({ell}, {m}): expected l >= 2 and |m| <= l")
    half = np.asarray(inclination, dtype=np.float64) / 2
    cos, sin = np.cos(half), np.sin(half)
    polar = np.zeros_like(half)
    # Goldberg's sum, over the r for which both binomials are non-zero.
    for r in range(max(0, m + 2), min(ell + 2, ell + m) + 1):
        power = 2 * r - 2 - m
        coefficient = (-1) ** (ell + m - r) * comb(ell + 2, r) * comb(ell - 2, r - 2 - m)
        polar = polar + float(coefficient) * cos**power * sin ** (2 * ell - power)
    ratio = factorial(ell + m) * factorial(ell - m) / (factorial(ell + 2) * factorial(ell - 2))
    norm = sqrt(ratio * (2 * ell + 1) / (4 * pi))
    turn: NDArray[np.complex128] = np.exp(1j * m * np.asarray(azimuth, dtype=np.float64))
    return turn * (norm * polar)
