"""Whether to trust a model: diagnostics, plots and the report. Matplotlib loads only with the plots."""
