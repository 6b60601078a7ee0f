"""Rockchip's NPUs, which are reached through its compiler, rknn-toolkit2."""
