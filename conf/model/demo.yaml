# @package _global_
# A small CNN for handwritten digits, bundled with its data.
input: ""
model:
  source: demo
