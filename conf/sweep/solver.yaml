# @package _global_
# The closed-form solver's constants. They matter most with quant.weight_bits=4 or fewer.
defaults:
  - override /hydra/sweeper: optuna
  - override /quant: solve

eval:
  search_share: 0.5
  objectives: [accuracy]

hydra:
  sweeper:
    n_trials: 32
    params:
      quant.calibration_method: choice(Fisher, MSE, MinMax)
      quant.solver.damping: tag(log, interval(0.001, 0.3))
      quant.solver.scarcity_damping: interval(0, 3)
      quant.solver.restore_gain: interval(0, 1)
      quant.enable_balancing: choice(false, true)
