# @package _global_
defaults: [minmax, _self_]
plugins: [my_methods.tighten]
quant:
  extra_methods: [Tighten]
  init: nearest
