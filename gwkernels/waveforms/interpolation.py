"""Interpolation by the polynomial through the nearest few nodes, which need not be even.

It is local, so its cost does not grow with the series, and a spoilt sample spoils little else.
Nodes are on the host, and values may be on a card.
"""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from gwkernels.arrays import Array, beside, dtype_of, empty_beside, library, take

FINE_TAPS = 10
"""Enough for a ringdown every 2 M, which has six samples a cycle, and its higher modes two."""
_FEW_PAIRS = 30_000
"""Of nodes, in all stencils: up to this, NumPy's calls cost more than their arithmetic."""


def stencil(
    nodes: NDArray[np.float64], times: NDArray[np.floating], taps: int
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The node indices and Lagrange weights that interpolate to `times`: (taps, *times.shape)."""
    first = _first_nodes(nodes, times, taps)
    return np.add.outer(np.arange(taps), first), _weights(nodes, times, first, taps)


def interpolate(nodes: NDArray[np.float64], values: Array, times: Array, taps: int) -> Array:
    """(..., n) values on (n,) nodes -> (..., k) values, in their own precision.

    `times` is (k,), or (B, k) with a row for each of the first axis of `values`. Outside the nodes,
    a series holds its first or last value. With fewer than `taps` nodes, all are used.
    """
    taps, times = min(taps, len(nodes)), times.clip(nodes[0], nodes[-1])
    times = beside(values, times) if times.ndim == 2 else times
    first = _first_nodes(nodes, times, taps)
    weights = beside(values, _weights(nodes, times, first, taps), dtype_of(values.real))
    if times.ndim == 2:
        shape = (len(times), *[1] * (values.ndim - 2), times.shape[1])
        first, weights = first.reshape(shape), weights.reshape(taps, *shape)
    starts = library(values).arange(0, math.prod(values.shape), len(nodes), device=values.device)
    first, flat = beside(values, first) + starts.reshape(*values.shape[:-1], 1), values.reshape(-1)
    result = flat.take(first) * weights[0]
    for tap in range(1, taps):
        result += flat[tap:].take(first) * weights[tap]
    return result


def interpolate_even(values: Array, places: NDArray[np.floating], taps: int) -> Array:
    """The same in a few calls, on the nodes 0, 1, ..., n - 1 >= taps - 1 and to (k,) `places`."""
    count = values.shape[-1]
    places = places.clip(0, count - 1)
    first = np.minimum(np.maximum(np.ceil(places) - taps // 2, 0), count - taps)
    weights = np.vander(places - first - taps // 2, taps) @ _even_polynomials(taps)
    near = take(values, first.astype(np.intp)[:, None] + np.arange(taps))
    return library(near).einsum("...kt,kt->...k", near, beside(near, weights, dtype_of(near)))


@cache
def _even_polynomials(taps: int) -> NDArray[np.floating]:
    """(powers, taps): each tap's weight, in powers of the distance from the middle one."""
    return np.linalg.inv(np.vander(np.arange(taps) - float(taps // 2)))


def _first_nodes(nodes: NDArray[np.float64], times: Array, taps: int) -> Array:
    # Searching the inner nodes alone keeps each stencil within the series.
    inner = nodes[taps // 2 : len(nodes) - (taps + 1) // 2]
    return library(times).searchsorted(beside(times, inner), times)


def _weights(nodes: NDArray[np.float64], times: Array, first: Array, taps: int) -> Array:
    """The product of a time's distances to the other nodes, over its value at the node itself."""
    if (xp := library(times)) is np:
        if taps**2 * first.size <= _FEW_PAIRS or np.ptp(first) >= taps * first.size:
            return _separate_weights(nodes.take(np.add.outer(np.arange(taps), first)), times)
        nodes, first = nodes[first.min() : first.max() + taps], first - first.min()
    placed = beside(times, nodes)
    distances = [times - placed[tap:].take(first) for tap in range(taps)]
    weights, product = empty_beside(times, (taps, *first.shape), float), xp.ones_like(distances[0])
    for tap, own in enumerate(_own_products(nodes, taps)):
        xp.divide(product, beside(times, own).take(first), out=weights[tap, ...])
        product *= distances[tap]
    for tap in range(taps - 1, 0, -1):
        weights[tap - 1] *= distances[tap]
        distances[tap - 1] *= distances[tap]
    return weights


def _separate_weights(
    near: NDArray[np.float64], times: NDArray[np.floating]
) -> NDArray[np.float64]:
    """The same from each time's own (taps, ...) nodes, for times that are few or far apart."""
    others = near.take(_others(len(near)), 0)
    weights: NDArray[np.float64] = (times - others).prod(0) / (near - others).prod(0)
    return weights


@cache
def _others(taps: int) -> NDArray[np.intp]:
    """(taps - 1, taps): under each tap, all the others."""
    return np.add.outer(np.arange(1, taps), np.arange(taps)) % taps


def _own_products(nodes: NDArray[np.float64], taps: int) -> list[NDArray[np.float64]]:
    """Each tap's product of distances to the other nodes, for a stencil from every node on."""
    # For each node, over its k nearest earlier nodes and over its k nearest later ones.
    earlier, later = [np.ones(len(nodes))], [np.ones(len(nodes))]
    for k in range(1, taps):
        gaps = nodes[k:] - nodes[:-k]
        earlier.append(earlier[-1][1:] * gaps)
        later.append(later[-1][:-1] * -gaps)
    count = len(nodes) - taps + 1
    return [earlier[tap][:count] * later[-1 - tap][tap:] for tap in range(taps)]
