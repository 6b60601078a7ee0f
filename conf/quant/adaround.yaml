# @package quant
# The solver, then learned rounding, a layer at a time.
defaults: [minmax, _self_]
calibration_method: Fisher
enable_rotation: true
enable_splitting: true
enable_balancing: true
enable_adaround: true
finetune_epochs: 100
finetune_batch_size: 4
finetune_block_size: 1
crops:
  fill_to: 384
finetune:
  step_positions: 1500
