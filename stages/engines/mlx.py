"""mlx-lm 0.32. The format refuses what it would not run."""

from stages.engines.engine import Engine, Known

MLX = Engine("mlx", "mlx-lm", (Known("run", "mlx", "*"),), (), lambda _: "mlx_lm.chat --model DIR")
