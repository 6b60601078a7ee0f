# @package _global_
# The best model that calibration alone gives: how ranges are chosen, and what evens them out.
defaults:
  - override /hydra/sweeper: optuna
  - override /quant: mse

eval:
  search_share: 0.5
  objectives: [accuracy]

hydra:
  sweeper:
    n_trials: 24
    params:
      quant.observer.error_power: interval(1.5, 4)
      quant.enable_equalization: choice(false, true)
      quant.enable_balancing: choice(false, true)
      quant.enable_bias_correction: choice(false, true)
