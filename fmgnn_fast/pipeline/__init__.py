"""From a user's graph to a saved model and its predictions. `fmgnn_fast` exports what is public."""
