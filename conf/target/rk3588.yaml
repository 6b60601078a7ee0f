# @package _global_
# Rockchip RK3588.
target_hardware: RK3588
