"""Text tables, problem images and the HTML report."""
