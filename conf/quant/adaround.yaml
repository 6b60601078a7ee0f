# @package quant
# The solver, then learned rounding, a layer at a time.
calibration_method: MSE
enable_smooth_quant: false
enable_equalization: false
enable_rotation: true
enable_balancing: false
enable_easy_quant: false
enable_solver: false
enable_bias_correction: false
enable_adaround: true
enable_brecq: false
enable_qdrop: false
enable_lsq: false
enable_auto: false
finetune_epochs: 200
finetune_batch_size: 4
finetune_block_size: 1
crops:
  fill_to: 384
finetune:
  step_positions: 1500
