"""File access by URL. fsspec and its backends are imported only when a URL is read or written."""
