"""A researcher's own methods, outside qforge. See docs/reference/extending.md."""
