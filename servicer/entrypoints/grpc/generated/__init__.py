"""Made from proto/ by `make proto`."""
