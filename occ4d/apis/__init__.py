"""The jobs behind the commands, callable from Python."""
