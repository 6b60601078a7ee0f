"""A build: its stages in order, the preflight, saved builds and the output folder."""
