"""Triton kernels.

Each stands in for a plain torch routine, once it has given that routine's result on the device.
"""
