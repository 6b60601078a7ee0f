# @package quant
# The solver, then learned weights, scales and zero points (LSQ+), a block at a time.
defaults: [minmax, _self_]
calibration_method: Fisher
enable_rotation: true
enable_splitting: true
enable_balancing: true
enable_lsq: true
finetune_epochs: 200
finetune_batch_size: 4
crops:
  fill_to: 384
finetune:
  step_positions: 1500
  regularization: 1.0
  regularization_growth: 2
