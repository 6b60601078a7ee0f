# @package _global_
# Huawei Ascend 310B (Atlas 200I and 500 A2).
target_hardware: ASCEND310B
