"""Finding recordings, reading their action tables, and aligning the rows with the video frames.

`sources.py` finds each video's table. `layouts.read_table` turns the file into a `RawTable` (named columns) and that
into an `ActionTable` (validated arrays). `alignment.py` pools its rows onto frames, giving a `ClipTable`, and
`coverage.py` marks the frames that have no label.
"""
