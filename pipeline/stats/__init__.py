"""Counts that add up across parts, and the statistics that follow from their sum."""
