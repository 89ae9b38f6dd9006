"""CUDA kernels, in Triton. Matrix products and the towers' attention go to torch's libraries."""
