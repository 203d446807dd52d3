"""What the plugin adds to a training step at the sizes that clusters run, by part."""
