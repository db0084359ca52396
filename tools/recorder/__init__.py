"""Recording a random player in a Gymnasium environment."""
