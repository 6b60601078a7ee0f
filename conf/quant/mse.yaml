# @package quant
# Ranges with the least rounding and clipping error.
calibration_method: MSE
enable_smooth_quant: false
enable_equalization: false
enable_rotation: false
enable_balancing: false
enable_easy_quant: false
enable_solver: false
enable_bias_correction: false
enable_adaround: false
enable_brecq: false
enable_qdrop: false
enable_lsq: false
enable_auto: false
