# @package _global_
# NationalChip GX8008, GX8009 and GX8010.
target_hardware: LEO
