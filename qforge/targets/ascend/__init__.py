"""Huawei Ascend, which is reached through its model converter, ATC."""
