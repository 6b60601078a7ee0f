# @package quant
# Ranges that leave out the rarest values.
defaults: [minmax, _self_]
calibration_method: Percentile
