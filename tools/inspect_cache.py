"""The same command as `stateplay-inspect-cache`."""

from cache.inspection.cli import main

if __name__ == "__main__":
    main()
