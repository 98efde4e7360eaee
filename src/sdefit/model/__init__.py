"""An SDE, handwritten or learned, and what can be computed from one."""
