"""The kernels as torch operators, with their derivatives."""
