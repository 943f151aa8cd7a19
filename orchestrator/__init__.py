"""What runs, where and when: the sweep file, the plan, the caches, Ray, and the report."""

__version__ = "0.1.0"
