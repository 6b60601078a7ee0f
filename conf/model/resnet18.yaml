# @package _global_
# ResNet-18 from timm. Give it images with calibration.dataset=.
input: ""
model:
  source: timm
  name: resnet18.a1_in1k
