"""These modules present results as tables, charts and web pages."""
