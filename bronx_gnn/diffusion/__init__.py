"""The diffusion, its solvers and kernels, keyed noise, and the halo exchange."""
