"""`runner predict`: from an image, a folder or a video to annotated files and a table."""
