# @package quant
# Ranges with the least rounding and clipping error.
defaults: [minmax, _self_]
calibration_method: MSE
