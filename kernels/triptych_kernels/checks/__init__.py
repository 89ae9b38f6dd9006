"""Checks of each kernel against its twin, on the machine at hand. `triptych doctor` and the GPU benchmark run them."""
