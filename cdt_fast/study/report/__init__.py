"""From a folder of runs to tables and a figure."""
