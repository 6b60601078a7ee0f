# @package _global_
defaults:
  - override /target: generic

calibration:
  shuffle: true
compiler:
  emit_c: false
quant:
  weight_bits: 4

hydra:
  sweeper:
    params:
      quant: minmax, solve
      calibration.size: 2, 8, 32, 128
      seed: 0, 1, 2
