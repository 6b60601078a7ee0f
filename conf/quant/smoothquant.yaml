# @package quant
# Moves outlier channels from the activations into the weights.
defaults: [minmax, _self_]
enable_smooth_quant: true
