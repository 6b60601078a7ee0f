"""Measures what quantization lost."""
