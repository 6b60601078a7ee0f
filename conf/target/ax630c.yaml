# @package _global_
# Axera AX630C, using its whole NPU.
target_hardware: AX620E
npu_mode: NPU2
