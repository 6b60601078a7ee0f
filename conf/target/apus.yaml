# @package _global_
# NationalChip GX830X.
target_hardware: APUS
