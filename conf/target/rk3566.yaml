# @package _global_
# Rockchip RK3566.
target_hardware: RK3566
