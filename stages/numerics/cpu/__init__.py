"""Compiled kernels for the CPU.

Each gives the very bytes of a plain torch routine, which is its definition. They do the same
float32 operations in the same order, so none of them may be compiled with fast math.
"""
