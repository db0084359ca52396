"""build_cache: plan the clips, decode and encode them, write the shards and publish the index. Start at run.py."""
