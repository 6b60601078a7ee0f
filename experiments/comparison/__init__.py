"""Accuracy against time, for qforge and its peers, on ImageNet classifiers."""
