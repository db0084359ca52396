"""The inspect_cache command: a summary of a cache, its verification, and a contact sheet of a clip."""
