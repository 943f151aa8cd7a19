"""The study, declared once: a table each of axes, methods and tasks.

The sweep file's keys, the grid, `--only`, the cells' labels, the columns of the results and the classifier's checks are
all derived from these tables. An entry names its code as `module:name`, so that planning does not import torch.
"""
