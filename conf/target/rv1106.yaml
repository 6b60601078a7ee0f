# @package _global_
# Rockchip RV1106.
target_hardware: RV1106
