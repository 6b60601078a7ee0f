# @package quant
# Weight and activation scales that maximise each layer's cosine with float.
defaults: [minmax, _self_]
enable_easy_quant: true
