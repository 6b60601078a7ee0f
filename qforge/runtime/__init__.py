"""The program file, its simulator, and the two ways to run it: from Python and on .bin files."""
