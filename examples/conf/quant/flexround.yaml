# @package _global_
defaults: [mse, _self_]
plugins: [my_methods.flexround]
quant:
  extra_methods: [FlexRound]
  init: nearest
  finetune_epochs: 200
  finetune_batch_size: 8
