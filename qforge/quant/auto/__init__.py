"""Chooses types by measurement, for protection and for the goals of `quant=auto`."""
