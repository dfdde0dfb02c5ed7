"""Mixed requests while the fleet is broken and changed. Every answer must be exact."""
