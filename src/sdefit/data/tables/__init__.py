"""From files and dataframes to experiments. Only this package imports a table library to read."""
