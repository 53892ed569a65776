"""Files: atomic writes, locks, CSV tables and remote file systems."""
