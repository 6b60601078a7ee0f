from qforge.runtime.program_file import load_executable


def load_program(source):
    """Just the integer graph, at the main shapes."""
    return load_executable(source).groups[0].program
