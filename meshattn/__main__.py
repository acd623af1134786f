"""`python -m meshattn`, which is what torchrun starts."""

from meshattn.cli.app import main

main()
