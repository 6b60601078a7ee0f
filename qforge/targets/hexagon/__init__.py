"""Qualcomm's Hexagon NPUs, which are reached through the compiler in the package onnxruntime-qnn."""
