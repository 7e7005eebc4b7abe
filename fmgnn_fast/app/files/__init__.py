"""Tables in and out, and the model folder. Nothing here knows a model."""
