# @package _global_
# Any torchvision classifier, with model.name=NAME.
input: ""
model:
  source: torchvision
