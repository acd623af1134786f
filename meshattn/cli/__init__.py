"""The command line. It parses and prints, and imports torch only inside a command."""
