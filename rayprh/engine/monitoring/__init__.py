"""The monitoring of a running study: the progress display, the log, metrics and partial reports."""
