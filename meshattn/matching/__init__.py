"""Scan to scan: preparation, Deep Shells, the body start and landmarks."""
