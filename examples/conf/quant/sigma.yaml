# @package _global_
defaults: [minmax, _self_]
plugins: [my_methods.sigma]
quant:
  calibration_method: Sigma
  plugin_settings: {sigmas: 6}
