"""The time and memory of each command, as a whole process, on a usual input and on one ten times its size."""
