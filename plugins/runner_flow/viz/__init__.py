"""Flow as images: the colour coding, legends and previews."""
