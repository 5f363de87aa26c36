# Leaves the KV cache in the model's dtype.
{}
