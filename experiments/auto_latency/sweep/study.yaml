# @package _global_
defaults:
  - override /quant: auto

hydra:
  sweeper:
    params:
      quant.auto.max_wide_macs: 0, 0.1, 0.25, 0.5, 0.75, 1
