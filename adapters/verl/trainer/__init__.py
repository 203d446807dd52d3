"""What runs in the trainer's driver."""
