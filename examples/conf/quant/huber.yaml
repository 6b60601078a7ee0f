# @package _global_
defaults: [brecq, _self_]
plugins: [my_methods.huber]
quant:
  extra_methods: [Huber]
