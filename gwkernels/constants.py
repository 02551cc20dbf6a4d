"""Sizes that every model shares, and that the kernels are written for."""

HEAD_SIZE = 16
NORM_EPS = 1e-5
FRAME_WINDOW = 500
"""The frame measures a waveform over this many final samples."""
