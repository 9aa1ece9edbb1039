"""Find what a job changes and no state dict holds. Store what is plain data, and name the rest.

``survey`` walks the live objects within ``limits``, and ``changes`` compares two surveys. ``selection`` decides what
becomes of each change. ``forms`` writes the stored form and ``applying`` reads it. ``audit`` ties them to a launch.
"""
