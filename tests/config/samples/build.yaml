input: 模型.onnx
target_hardware: AX620E
npu_mode: NPU2
input_shapes: image:1x3x8x8;state:1x4
quant:
  calibration_method: MSE
  precision_analysis: true
  refine_weight_threshold: 1e-5
  input_configs:
    - tensor_name: image
      calibration_dataset: s3://bucket/a#b.tar
      calibration_mean: [127.5, 0, -1]
      calibration_size: -1
    - tensor_name: 1.10
      calibration_format: Numpy
  layer_configs:
    - {start_tensor_names: 013, end_tensor_names: [DEFAULT], data_type: U16}
op_processors:
  - op_name: pool
    attrs: {ceil_mode: 1, pads: [0, 1], alpha: 5e-1, mode: edge}
