# @package _global_
# Axera M57.
target_hardware: M57
