# @package _global_
# NationalChip GX8002.
target_hardware: GRUS
