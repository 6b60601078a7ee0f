# @package _global_
# Accuracy against estimated latency: how much of the model quant=auto may widen.
defaults:
  - override /hydra/sweeper: optuna
  - override /quant: auto

eval:
  search_share: 0.5
  objectives: [accuracy, latency_ms]

hydra:
  sweeper:
    n_trials: 24
    params:
      quant.auto.max_wide_macs: interval(0, 1)
      quant.calibration_method: choice(Fisher, MSE, MinMax)
      quant.enable_balancing: choice(false, true)
