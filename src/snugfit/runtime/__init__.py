"""What runs on every call: the compiled module, its guards, the bridge to autograd, and collectives."""
