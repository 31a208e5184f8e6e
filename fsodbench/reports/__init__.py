"""Tables, plots, heatmaps and the HTML page. Nothing here imports torch."""
