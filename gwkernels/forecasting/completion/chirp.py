"""A least-squares fit of a quasi-circular chirp to the last 1100 M of an inspiral.

    h(t) = sum over m = +-1..+-5 of (a_m + b_m v) v^p_m exp(-i m phase(t)) + c + d E(t)

The orbital phase and the envelope, log v^2, are polynomials in the logarithm of the time before the
window's end. The powers p_m are the leading post-Newtonian ones. E is the radiated energy, which
the memory follows. Mode content, orientation, sign and handedness all go into the linear weights,
so the phase is free of them, and what is left over is eccentricity, precession or noise.

The fit is by variable projection: Gauss-Newton steps on the polynomials, with the linear weights
solved for at each step.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev
from numpy.typing import NDArray

Array = NDArray[Any]

WINDOW = 1100.0
PHASE_TERMS = 8
ENVELOPE_TERMS = 5
# Each harmonic's m, and its power of v. A second power lets a weight drift; on m = 2 that would
# mimic the polynomials.
HARMONICS = ((2, 2), (1, 3), (1, 4), (3, 3), (3, 4), (4, 4), (4, 5), (5, 5))
ORDERS = np.array([sign * m for sign in (1, -1) for m, _ in HARMONICS], np.float32)
POWERS = np.array([power for _, power in 2 * HARMONICS])

_SAMPLES = 256
_LAST_STEP = 2.0
_LAG_SCALE = 100.0
_GUESS_TERMS = 5
_STEPS = 5
_RIDGE = 1e-6
_LARGEST_ENVELOPE = 3.0
_TINY = np.finfo(np.float32).eps

_share = np.linspace(1, 0, _SAMPLES)
LAGS = -_share * (WINDOW * _share + (1 - _share) * _LAST_STEP * (_SAMPLES - 1))
"""Where a fit samples the strain, in M from the window's end. They lie closest together there."""
SPACING = np.gradient(LAGS)

_span = np.log1p(WINDOW / _LAG_SCALE)
_x = 1 - 2 * np.log1p(-LAGS / _LAG_SCALE) / _span
BASIS = chebyshev.chebval(_x, np.eye(PHASE_TERMS))
"""(terms, samples). Every term is 1 at the window's end."""
_SLOPES = chebyshev.chebval(_x, chebyshev.chebder(np.eye(PHASE_TERMS)))
_SLOPES *= 2 / _span / (_LAG_SCALE - LAGS)
# A low-order fit that trusts neither end, where an analytic signal is wrong.
_trust = np.sqrt(np.sin(np.pi * _share).clip(0.01))
_GUESS = np.linalg.pinv(BASIS[:_GUESS_TERMS] * _trust) * _trust[:, None]


@dataclass(frozen=True)
class Chirp:
    """The fits of B rows."""

    phase: Array
    """(B, PHASE_TERMS) coefficients of BASIS. The phase rises with time."""
    envelope: Array
    """(B, ENVELOPE_TERMS) coefficients. The envelope is zero at the end."""
    weights: Array
    """(B, harmonics) complex, in the strain's units."""
    offset: Array
    """(B, 2) complex: the memory, or any other slow offset, at the window's start and end."""
    amplitude: Array
    """(B,) rms of the strain without its offset."""
    pace: Array
    """(B,) rms frequency of the strain, which holds also where the window has too few cycles."""
    residual: Array
    """(B, samples) complex: what the fit leaves over, as a share of `amplitude`."""

    def frequency(self, sample: int = -1) -> Array:
        """(B,) orbital frequency M Omega at one of LAGS."""
        result: Array = np.abs(self.phase @ _SLOPES[:, sample]) + _TINY
        return result

    @property
    def growth(self) -> Array:
        """(B,) the factor by which the frequency rises over the window."""
        result: Array = self.frequency() / self.frequency(0)
        return result


def harmonics(phase: Array, envelope: Array) -> Array:
    """(B, n) orbital phase and envelope -> (B, harmonics, n), to be summed with a fit's weights."""
    angle = phase.astype(np.float32)
    speed = np.exp(envelope.clip(-_LARGEST_ENVELOPE, _LARGEST_ENVELOPE).astype(np.float32) / 2)
    leading = [(np.cos(angle) - 1j * np.sin(angle)) * speed]
    for _ in range(max(m for m, _ in HARMONICS) - 1):
        leading.append(leading[-1] * leading[0])
    terms = np.empty((len(phase), len(ORDERS), phase.shape[1]), np.complex64)
    for k, (m, power) in enumerate(HARMONICS):
        np.multiply(leading[m - 1], speed ** (power - m), out=terms[:, k])
    np.conjugate(terms[:, : len(HARMONICS)], out=terms[:, len(HARMONICS) :])
    return terms


def fit_chirp(strain: Array) -> Chirp:
    """Fit finite complex (B, samples) strain of any size, sampled at LAGS."""
    mean = strain.mean(1, keepdims=True)
    size = np.abs(strain - mean).max(1, keepdims=True)
    size[size == 0] = 1
    data = ((strain - mean) / size).astype(np.complex64)
    basis = BASIS[1:].astype(np.float32)
    phase, envelope = _guess(data)
    for step in range(_STEPS + 1):
        envelope[:, 0] = -envelope[:, 1:].sum(1)
        growth = (envelope @ BASIS[:ENVELOPE_TERMS]).clip(-_LARGEST_ENVELOPE, _LARGEST_ENVELOPE)
        waves = harmonics(phase @ BASIS, growth)
        energy = np.cumsum(np.exp(5 * growth) * SPACING, 1, np.float32)
        slow = np.stack([1 - energy / energy[:, -1:], energy / energy[:, -1:]], 1)
        terms = np.concatenate([waves, slow], 1)
        adjoint = terms.conj()
        inverse = _inverse(adjoint @ terms.mT)
        linear = (inverse @ (adjoint @ data[..., None])).mT.astype(np.complex64)
        weights, offset = linear[..., : len(ORDERS)], linear[..., len(ORDERS) :]
        model, centred = weights @ waves, data - (offset @ slow)[:, 0]
        residual = centred - model[:, 0]
        if step < _STEPS:
            turned = (-1j * ORDERS * weights) @ waves
            jacobian = np.concatenate([turned * basis, model * basis[: ENVELOPE_TERMS - 1]], 1)
            shared, parts = adjoint @ jacobian.mT, jacobian.view(np.float32)
            curvature = parts @ parts.mT - (shared.conj().mT @ inverse @ shared).real
            change = (_inverse(curvature) @ (parts @ residual.view(np.float32)[..., None]))[..., 0]
            phase[:, 1:] += change[:, : PHASE_TERMS - 1]
            envelope[:, 1:] += change[:, PHASE_TERMS - 1 :]
    amplitude = np.maximum(rms(centred), _TINY)
    return Chirp(
        phase=phase,
        envelope=envelope,
        weights=weights[:, 0] * size,
        offset=offset[:, 0] * size + mean,
        amplitude=amplitude * size[:, 0],
        pace=rms(np.diff(data) / np.diff(LAGS)) / np.maximum(rms(data), _TINY),
        residual=residual / amplitude[:, None],
    )


def rms(rows: Array) -> Array:
    """(B, n) -> (B,)"""
    result: Array = np.sqrt(np.vecdot(rows, rows).real / rows.shape[1])
    return result


def _guess(data: Array) -> tuple[Array, Array]:
    """The polynomials, from the analytic signal of the stronger polarisation."""
    line = np.exp(0.5j * np.angle((data * data).sum(1, keepdims=True)))
    spectrum = np.fft.rfft((data * line.conj()).real, 2 * _SAMPLES)
    analytic = np.fft.ifft(spectrum, 2 * _SAMPLES)[:, :_SAMPLES]
    turns = np.angle(analytic[:, 1:] * analytic[:, :-1].conj())
    phase = np.zeros((len(data), PHASE_TERMS))
    phase[:, :_GUESS_TERMS] = np.cumsum(turns, 1, float) / 2 @ _GUESS[1:]
    envelope = 2 / 3 * np.log(np.abs(phase @ _SLOPES) + _TINY) @ _GUESS
    return phase, envelope[:, :ENVELOPE_TERMS]


def _inverse(gram: Array) -> Array:
    """Invert (B, K, K) normal matrices in double precision, also where they are singular."""
    gram = gram.astype(np.result_type(gram, np.float64))
    diagonal = np.einsum("bii->bi", gram)
    diagonal += _RIDGE * np.abs(diagonal) + _TINY
    return np.linalg.inv(gram)
