"""Runs the canonical graph in torch, many samples at a time, on the CPU or a GPU."""
