# @package _global_
# No vendor's limits: 2 to 16 bits, for research.
target_hardware: GENERIC
