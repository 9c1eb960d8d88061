"""The HTML report. Only `page` and `charts` need Jinja and Matplotlib."""
