"""Terminal output, and the HTTP client that fetches what commands show."""
