# @package quant
# Ranges that best keep each tensor's distribution.
defaults: [minmax, _self_]
calibration_method: KL
