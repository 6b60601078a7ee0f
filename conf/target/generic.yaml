# @package _global_
# No vendor's limits: 2 to 16 bits, for research. Writes C unless compiler.emit_c=false.
target_hardware: GENERIC
