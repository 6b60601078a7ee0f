"""A seeded fuzzer for the readers of users' files and strings. Run `python -m scripts.fuzz --help`.

Whatever it is given, a reader must return or raise `UserError`, within a cap on time and memory.
"""
