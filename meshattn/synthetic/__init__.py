"""Depth sequences with known bodies, made on the fly on any device."""
