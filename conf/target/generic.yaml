# @package _global_
# No vendor's limits: 2 to 16 bits, for research and for C output.
target_hardware: GENERIC
