"""What every package uses: errors, files, text and processes."""
