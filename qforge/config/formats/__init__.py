"""Parsers for the four config formats. Each returns a `Document`: loose data, and the line of each value."""
