"""Rewrites that move scale between neighbouring layers, channel by channel, and leave the output alone."""
