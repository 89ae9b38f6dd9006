"""CPU kernels, compiled by numba for the machine that they run on. They compute in float32."""
