"""From experiments to a learned SDE: terms, rows, normal equations, selection, solve."""
