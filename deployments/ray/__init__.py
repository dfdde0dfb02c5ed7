"""What joins mlx-fleet to Ray and Ray Serve."""
