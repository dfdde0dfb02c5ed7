"""What a decode step costs the host of a GPU, counted on any machine."""
