"""The `play` command: a web page from which the keyboard and the mouse control a world model."""
