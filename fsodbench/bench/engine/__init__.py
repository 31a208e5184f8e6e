"""The one trainer and the one predictor, with their inputs and their runtime."""
