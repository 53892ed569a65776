"""What the vision plugins share: image files and folder listing."""
