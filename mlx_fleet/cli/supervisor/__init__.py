"""The loop behind `up` and `join`, which keeps this Mac in a cluster whatever Mac is lost."""
