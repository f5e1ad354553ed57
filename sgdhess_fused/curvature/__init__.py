"""Hessian-vector products without an optimizer, and the spectra and constants built on them."""
