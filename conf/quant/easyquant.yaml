# @package quant
# Weight and activation scales that maximise each layer's cosine with float.
calibration_method: MinMax
enable_smooth_quant: false
enable_equalization: false
enable_rotation: false
enable_balancing: false
enable_easy_quant: true
enable_solver: false
enable_bias_correction: false
enable_adaround: false
enable_brecq: false
enable_qdrop: false
enable_lsq: false
enable_auto: false
