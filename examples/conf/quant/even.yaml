# @package _global_
defaults: [minmax, _self_]
plugins: [my_methods.even]
quant:
  extra_methods: [Even]
