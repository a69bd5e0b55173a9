"""From a model and an example call to one functional graph of forward and backward."""
