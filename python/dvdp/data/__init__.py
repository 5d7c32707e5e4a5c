"""Images in files, arrays and datasets, read and written."""
