# @package _global_
# Axera M76H.
target_hardware: M76H
