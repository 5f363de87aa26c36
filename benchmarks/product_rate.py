"""Prints the operations a second of a large matrix product, in the fastest dtype of the machine."""

import time

import torch

from stages.numerics.products import fast_dtype, linear

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
size = 8192 if device.type == "cuda" else 2048
matrix, times = torch.randn(size, size, device=device, dtype=fast_dtype(device)), []
for product in [linear, torch.mm] * 8:
    started = time.perf_counter()
    product(matrix, matrix)[0, 0].item()
    times.append(time.perf_counter() - started)
print(2 * size**3 / min(times))
