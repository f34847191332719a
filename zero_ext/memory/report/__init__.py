"""Turns the watch's files into a summary and a page. It needs neither torch nor DeepSpeed."""
