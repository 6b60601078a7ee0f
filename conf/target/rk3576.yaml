# @package _global_
# Rockchip RK3576.
target_hardware: RK3576
