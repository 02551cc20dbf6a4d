"""Completing a user's own inspiral: any units and sampling, and an unknown merger time."""
