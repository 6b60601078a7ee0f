# @package quant
# Ranges from the smallest and largest value seen; weights rounded to nearest.
# The other presets start from this one, so each of them overrides the switches of a config file.
calibration_method: MinMax
enable_smooth_quant: false
enable_equalization: false
enable_rotation: false
enable_splitting: false
enable_balancing: false
enable_easy_quant: false
enable_solver: false
enable_bias_correction: false
enable_adaround: false
enable_brecq: false
enable_qdrop: false
enable_lsq: false
enable_auto: false
