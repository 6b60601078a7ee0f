# @package _global_
# The Axera AX620E family: AX630C and AX620Q.
target_hardware: AX620E
