"""Checks the wheel and the sdist: `python -m tools.check_packages`."""
