# @package _global_
# Qualcomm's Hexagon NPUs, as in Snapdragon and Dragonwing chips. hexagon.arch says which.
target_hardware: HEXAGON
