"""The HTML page. Only this package needs jinja2 and matplotlib."""
