"""The few operations that a layer is made of, in four sets: reference, mlx, metal and cpu."""
