"""Turning a promoted model into the champion, here and on the Hub."""
