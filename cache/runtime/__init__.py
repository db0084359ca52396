"""Flag parsing, config files and distributed ranks, which all commands share."""
