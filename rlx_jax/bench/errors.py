"""Errors that the command reports in one line."""


class UsageError(Exception):
    """The command cannot run as asked, and the user can fix that."""
