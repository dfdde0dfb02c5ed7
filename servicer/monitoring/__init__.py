"""Request statistics, metrics and the status report."""
