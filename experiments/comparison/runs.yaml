# model: [method, ...]. A method is qforge's command line, or `peer=NAME` with the same width keys.
resnet18:
  - peer=onnxruntime
  - peer=quark
  - quant=minmax target=ax650
  - quant=solve target=ax650
  - peer=onnxruntime quant.weight_bits=4
  - quant=solve target=generic quant.weight_bits=4
  - quant=solve target=generic quant.weight_bits=4 quant.crops.fill_to=384
  - quant=adaround target=generic quant.weight_bits=4
  - quant=brecq target=generic quant.weight_bits=4
  - quant=lsq target=generic quant.weight_bits=4
  - quant=solve target=generic quant.weight_bits=4 quant.activation_bits=4
  - quant=qdrop target=generic quant.weight_bits=4 quant.activation_bits=4
efficientnet_lite0:
  - peer=onnxruntime
  - peer=quark
  - quant=minmax target=ax650
  - quant=solve target=ax650
  - quant=solve target=generic quant.weight_bits=4
  - quant=brecq target=generic quant.weight_bits=4
