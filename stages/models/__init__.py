"""What a model is: the module table of any model, and the declared families."""
