# @package quant
# Weights, scales and biases in closed form: most of the accuracy, with no training.
defaults: [minmax, _self_]
calibration_method: Fisher
enable_rotation: true
enable_splitting: true
enable_balancing: true
enable_solver: true
