"""Request statistics, and the totals behind the metrics and the status report."""
