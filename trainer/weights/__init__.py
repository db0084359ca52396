"""Building models, loading weights into them, and exporting them."""
