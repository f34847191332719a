"""Turns the watch's files into a summary and a page. It needs neither torch nor DeepSpeed."""

from zero_ext.memory.report.page import render_page
from zero_ext.memory.report.reader import Run, read_runs
from zero_ext.memory.report.summary import render_summary

__all__ = ["Run", "read_runs", "render_page", "render_summary"]
