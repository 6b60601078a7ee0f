"""Loops that torch has no single operator for, compiled for this CPU when they are first called."""
