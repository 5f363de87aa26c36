# Leaves the weights as they are.
{}
