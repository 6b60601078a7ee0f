"""A researcher's own methods, outside qforge. See docs/extending.md."""
