# @package quant
# The cheapest mix of types that meets the goal in quant.auto.
calibration_method: MSE
enable_smooth_quant: false
enable_equalization: false
enable_rotation: false
enable_balancing: true
enable_easy_quant: false
enable_solver: true
enable_bias_correction: false
enable_adaround: false
enable_brecq: false
enable_qdrop: false
enable_lsq: false
enable_auto: true
