"""Triton kernels, each beside the function that launches it. Only GPU code imports them."""
