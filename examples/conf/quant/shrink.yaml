# @package _global_
defaults: [minmax, _self_]
plugins: [my_methods.shrink]
quant:
  extra_methods: [shrink]
  plugin_settings: {ratios: [1, 0.9, 0.8, 0.7, 0.6]}
