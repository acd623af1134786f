"""Bakes the open body from Anny: python -m tools.bake_body."""
