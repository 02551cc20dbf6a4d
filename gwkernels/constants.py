"""Sizes that every model shares, and that the kernels are written for."""

import math

HEAD_SIZE = 16
ATTENTION_SCALE = math.log2(math.e) / math.sqrt(HEAD_SIZE)
"""From a query's product with a key to a score in base 2."""
MANY_KEYS = 256
"""Beyond this many, a GPU takes the CUDA attention kernels, and can decode by sweeps."""
NORM_EPS = 1e-5
FRAME_WINDOW = 500
"""The frame measures a waveform over this many final samples."""
