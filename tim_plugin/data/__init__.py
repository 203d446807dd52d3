"""What every other part passes around: trajectories, batches, routes, captures and findings."""
