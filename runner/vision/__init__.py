"""What the vision plugins share: image files, folder listing, class names and a base task."""
