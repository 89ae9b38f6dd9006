"""CUDA kernels, in Triton. Products of float weights and the towers' attention go to torch's libraries."""
