"""Reports: typed sections, and a renderer each for HTML, Markdown and the terminal."""
