"""Rotations of modes, on any device and with gradients.

A rotor is the first column (a, b) of a matrix of SU(2), on a last axis of two complex numbers. For
Euler's angles, a = cos(beta / 2) exp(-i (alpha + gamma) / 2) and b = sin(beta / 2) exp(i (alpha -
gamma) / 2). Modes lie along a last axis in the order of `labels_up_to`.
"""

import math
from functools import cache

import torch
from torch import Tensor

from gwkernels.waveforms.modes import labels_up_to


def phasor(angle: Tensor) -> Tensor:
    """exp(i angle). `torch.polar` is several times slower on a CPU."""
    return torch.complex(angle.cos(), angle.sin())


def about_z(angle: Tensor) -> Tensor:
    a = phasor(-angle / 2)
    return torch.stack([a, torch.zeros_like(a)], -1)


def about_vector(vector: Tensor) -> Tensor:
    """The turn about (..., 3) vectors by their length."""
    half = (vector.square().sum(-1) + torch.finfo(vector.dtype).eps ** 2).sqrt() / 2
    x, y, z = (vector * (half.sin() / (2 * half))[..., None]).unbind(-1)
    return torch.stack([torch.complex(half.cos(), -z), torch.complex(y, -x)], -1)


def towards(axis: Tensor) -> Tensor:
    """A rotor that takes the z axis to each (..., 3) unit vector."""
    x, y, z = axis.unbind(-1)
    across = torch.complex(x, y)
    north = torch.stack([1 + z + 0j, across], -1)
    south = torch.stack([across.conj(), 1 - z + 0j], -1)
    return normalised(torch.where(z[..., None] >= 0, north, south))


def normalised(rotor: Tensor) -> Tensor:
    return rotor * torch.view_as_real(rotor).square().sum((-2, -1))[..., None].rsqrt()


def compose(outer: Tensor, inner: Tensor) -> Tensor:
    """`inner`, and then `outer`."""
    (a, b), (c, d) = outer.unbind(-1), inner.unbind(-1)
    return torch.stack([a * c - b.conj() * d, b * c + a.conj() * d], -1)


def inverse(rotor: Tensor) -> Tensor:
    a, b = rotor.unbind(-1)
    return torch.stack([a.conj(), -b], -1)


def turn_vector(rotor: Tensor, vector: Tensor) -> Tensor:
    (a, b), (x, y, z) = rotor.unbind(-1), vector.unbind(-1)
    plane = torch.complex(x, y)
    across = a.conj() ** 2 * plane - b**2 * plane.conj() + 2 * a.conj() * b * z
    along = ((a * a.conj() - b * b.conj()) * z - 2 * a * b * plane.conj()).real
    return torch.stack([across.real, across.imag, along], -1)


def turn_modes(rotor: Tensor, modes: Tensor) -> Tensor:
    """(..., modes) in some axes -> the same in the axes in which those have the attitude `rotor`.

    Wigner's matrix is a turn about x, then y, then z, each diagonal in a fixed basis. Unlike
    Euler's, these angles are smooth at the identity.
    """
    rotor = rotor.to(modes.dtype)
    *bases, quarter, multiples, spread = _bases(modes.shape[-1], modes.dtype, modes.device)
    # The rotor after a quarter turn about y, whose Euler angles are those wanted.
    real, imaginary = (torch.view_as_real(rotor.resolve_conj()).flatten(-2) @ quarter).chunk(2, -1)
    pitch = torch.atan2(*torch.hypot(real, imaginary).flip(-1).chunk(2, -1))
    angles = torch.cat([torch.atan2(imaginary, real), pitch], -1)
    # Modes with the same |m| share a cosine and a sine, which a product lays out as their phasors.
    angles = multiples @ angles.reshape(-1, 3).T
    for basis, waves in zip(bases, torch.cat([angles.cos(), angles.sin()], 1), strict=True):
        turn = (waves.T @ spread).view(*rotor.shape[:-1], modes.shape[-1], 2)
        modes = (modes @ basis) * torch.view_as_complex(turn)
    return modes


@cache
def _bases(count: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    """Matrices for rows of modes, for rotors, from angles to their multiples, and on to phasors."""
    top = math.isqrt(count + 4) - 1
    quarters, eigenvectors = [], []
    for ell in range(2, top + 1):
        m = torch.arange(-ell, ell, dtype=torch.float64)
        raising = (ell * (ell + 1) - m * (m + 1)).sqrt().diag(-1)
        generator = (raising - raising.T) / 2j
        eigenvectors.append(torch.linalg.eigh(generator)[1])
        quarters.append(torch.linalg.matrix_exp(0.5j * math.pi * generator))
    quarter, basis = torch.block_diag(*quarters), torch.block_diag(*eigenvectors)
    with torch.inference_mode(False):  # they are kept, and training may use them
        matrices = [x.T.to(device, dtype).contiguous() for x in (quarter, basis.mH, basis)]
        # (a, b) -> the real and then the imaginary parts of (a - conj b, b + conj a).
        rotors = torch.tensor([[1, 1, 0, 0], [0, 0, 1, -1], [-1, 1, 0, 0], [0, 0, 1, 1]])
        angles = torch.tensor([[1, 1, 0], [0, 0, -2], [1, -1, 0]])
        multiples = angles[:, None] * torch.arange(top + 1)[:, None]
        spread = torch.zeros(2, top + 1, count, 2)
        for k, (_, order) in enumerate(labels_up_to(top)):
            spread[0, abs(order), k, 0], spread[1, abs(order), k, 1] = 1, math.copysign(1, order)
        real = rotors, multiples, spread.reshape(-1, 2 * count)
        return *matrices, *(x.to(device, dtype.to_real()) for x in real)
