# @package _global_
# Accuracy against the size of the weights, on the target that takes any width.
defaults:
  - override /hydra/sweeper: optuna
  - override /quant: solve
  - override /target: generic

eval:
  search_share: 0.5
  objectives: [accuracy, weight_bytes]
compiler:
  emit_c: false

hydra:
  sweeper:
    n_trials: 32
    params:
      quant.weight_bits: range(2, 8)  # Optuna's ranges include their end
      quant.end_layer_bits: choice(0, 6, 8)
      quant.per_channel: choice(true, false)
      quant.solver.damping: tag(log, interval(0.001, 0.3))
