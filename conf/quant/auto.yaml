# @package quant
# The cheapest mix of types that meets the goal in quant.auto.
defaults: [minmax, _self_]
calibration_method: Fisher
enable_rotation: true
enable_splitting: true
enable_balancing: true
enable_solver: true
enable_auto: true
