"""Reading a launch: what it asks for, what conflicts with that, and which of veRL's settings follow."""
