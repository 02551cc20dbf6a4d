"""Waveforms: the time grid, modes and harmonics, overlaps, generators and file readers."""
