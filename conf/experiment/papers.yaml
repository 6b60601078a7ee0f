# @package _global_
# The protocol of the BRECQ and QDrop papers. It wants ImageNet and a GPU:
#   qforge experiment=papers model=resnet18 quant=qdrop quant.activation_bits=4 quant.device=cuda:0 \
#       calibration.dataset=imagenet/train eval.dataset=imagenet/val
defaults:
  - override /quant: brecq
  - override /target: generic

calibration:
  size: 1024
  fit: center_crop
compiler:
  emit_c: false
quant:
  weight_bits: 4
  symmetric_weights: false
  end_layer_bits: 8
  conv_bias_data_type: FP32
  enable_rotation: false
  enable_splitting: false
  enable_balancing: false
  init: nearest
  finetune_epochs: 20000
  finetune_batch_size: 32
  finetune_lr: 1.0e-3
  crops:
    fill_to: 0
  finetune:
    step_positions: 0
    rounding_rate: 1
    weight_scale_rate: 0
    bias_rate: 0
    scarcity_slowdown: 0
    pooled_weight: 0
    regularization: 0.01
    relative_regularization: false
    regularization_growth: 1
    warmup: 0.2
    beta_start: 20
    beta_end: 2
    holdout: 0
