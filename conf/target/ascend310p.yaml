# @package _global_
# Huawei Ascend 310P (Atlas inference cards).
target_hardware: ASCEND310P
