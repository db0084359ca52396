"""Reading and writing video files.

`probe` scans a file into a `VideoInfo`, `timing` recovers its frame rate, `timeline` selects the frames to keep,
and `read` decodes them as upright RGB images.
"""
