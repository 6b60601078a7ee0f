# @package _global_
defaults:
  - override /target: generic

compiler:
  emit_c: false

hydra:
  sweeper:
    params:
      quant.activation_bits: 8, 4
      quant.weight_bits: 4, 3, 2
      quant: minmax, mse, solve, adaround, qdrop
