"""Turning a promoted model into the champion, and handing it over."""
