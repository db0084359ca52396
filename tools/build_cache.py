"""The same command as `stateplay-build-cache`."""

from cache.builder.cli import main

if __name__ == "__main__":
    main()
