# @package quant
# Weights, scales and biases in closed form: most of the accuracy for no gradient steps.
calibration_method: MSE
enable_smooth_quant: false
enable_equalization: false
enable_rotation: true
enable_balancing: false
enable_easy_quant: false
enable_solver: true
enable_bias_correction: false
enable_adaround: false
enable_brecq: false
enable_qdrop: false
enable_lsq: false
enable_auto: false
