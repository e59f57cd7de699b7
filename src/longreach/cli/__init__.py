"""The command line. A command's module imports torch only once the command runs."""

from longreach.cli.app import main

__all__ = ["main"]
