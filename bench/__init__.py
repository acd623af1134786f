"""meshattn's ops beside their rivals. Run `python -m bench --help`."""
