"""CUDA kernels, in Triton. Matmuls of float weights and the towers' attention go to torch's libraries."""
