# @package _global_
# Axera AX650N and AX8850.
target_hardware: AX650
