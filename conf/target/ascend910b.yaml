# @package _global_
# Huawei Ascend 910B (Atlas A2).
target_hardware: ASCEND910B
