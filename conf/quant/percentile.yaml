# @package quant
# Ranges that leave out the rarest values.
calibration_method: Percentile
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
